"""Score a run's checkpoint on a split or a new corpus, and analyse its errors."""

import functools
from collections.abc import Sequence

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.run_parser("evaluate", __doc__)
    cli.add_data_flag(parser)
    parser.add_argument("--split", help="default: validation, or with --data all of that corpus")
    cli.add_output_flags(parser, "for the results (default: in the run's eval)", metavar="FOLDER")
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
    args = cli.parse_for_run(parser, argv)
    if args.data and args.tune and not args.split:
        parser.error("--tune would tune on the data that it scores. Give --split, or tune first")
    if args.data and args.calibrate and not args.split:
        parser.error("--calibrate would fit the data that it scores. Give --split")
    if args.save and not args.tune:
        parser.error("--save keeps what --tune finds. Add --tune")

    from asr.distributed.launcher import launch_command
    from asr.evaluation.job import EvaluationOptions, evaluate
    from asr.runs.run import Run

    run, options = Run.open(**args.run), cli.options(EvaluationOptions, args)
    return launch_command(functools.partial(evaluate, run, options), args)


if __name__ == "__main__":
    cli.run(main)
