"""Score a run's checkpoint on a split or a new corpus, and analyse its errors."""

from collections.abc import Sequence
from pathlib import Path

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("evaluate", __doc__, config=False)
    cli.add_run_flags(parser)
    parser.add_argument("--split", help="default: validation, or with --data all of that corpus")
    parser.add_argument("--data", metavar="PATH", help="another corpus to score, in any layout")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="for the results (default: in the run's `eval`)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace results there that a person has edited"
    )
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="first calibrate word confidences on the validation split, and keep that in the run",
    )
    cli.add_chunk_flag(parser, "score as a stream with chunks of this length would hear it")
    cli.add_route_flags(parser)
    searching = cli.add_beam_flags(parser)
    searching.add_argument(
        "--tune", action="store_true", help="first find the weights on the validation split"
    )
    searching.add_argument(
        "--save", action="store_true", help="keep the tuned search in the run, as its default"
    )
    cli.add_rank_flags(parser)
    args = parser.parse_args(argv)
    folder, beam = cli.used_run(parser, args), cli.wants_beam(parser, args)
    if args.data == "":
        parser.error("--data is empty. Give the path of a corpus")
    if args.data and args.tune and not args.split:
        parser.error("--tune would tune on the data that it scores. Give --split, or tune first")
    if args.data and args.calibrate and not args.split:
        parser.error("--calibrate would fit the data that it scores. Give --split")
    if args.save and not args.tune:
        parser.error("--save keeps what --tune finds. Add --tune")

    from asr.distributed.cluster import Cluster
    from asr.distributed.launcher import launch
    from asr.evaluation.job import EvaluationJob
    from asr.evaluation.trained_job import RouteOptions

    job = EvaluationJob.of_run(
        folder,
        args.config,
        args.override + cli.beam_overrides(args) + cli.precision_overrides(args.precision),
        args.trust_code,
        data=args.data,
        split=args.split,
        beam=beam,
        best=not args.load_last,
        tune=args.tune,
        save=args.save,
        calibrate=args.calibrate,
        hotwords=args.hotwords,
        chunk_seconds=args.chunk_seconds,
        output=args.output,
        overwrite=args.overwrite,
        inputs=cli.named_files(args),
        route=RouteOptions(args.window_seconds, args.vad),
    )
    return launch(job, Cluster.from_flags(args))


if __name__ == "__main__":
    cli.run(main)
