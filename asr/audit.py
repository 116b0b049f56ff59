"""Rank a corpus by how likely each transcript is wrong, with a page to listen on."""

from collections.abc import Sequence
from pathlib import Path

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("audit", __doc__, config=False)
    cli.add_run_flags(parser)
    parser.add_argument(
        "--data", metavar="PATH", help="a corpus in any layout; by default the run's"
    )
    parser.add_argument("--split", help="default: train, or with --data all of that corpus")
    parser.add_argument(
        "--output",
        type=Path,
        default="audit.jsonl",
        metavar="FILE",
        help="JSON lines, with an .html and an .exclude.txt beside it (default: %(default)s)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    parser.add_argument(
        "--min_score",
        type=cli.at_least(0, float),
        default=8.0,
        help="from which a transcript is listed for data.exclude (default: %(default)s)",
    )
    parser.add_argument(
        "--top", type=cli.at_least(1), default=50, help="shown on the page (default: %(default)s)"
    )
    parser.add_argument("--no_audio", action="store_true", help="leave the recordings off the page")
    cli.add_route_flags(parser)
    cli.add_rank_flags(parser)
    args = parser.parse_args(argv)
    folder = cli.used_run(parser, args)
    if args.data == "":
        parser.error("--data is empty. Give the path of a corpus")

    from asr.config.load import overrides_for_other_data
    from asr.curation.auditing import AuditJob, AuditOptions
    from asr.data.corpus.splits import EVERYTHING
    from asr.distributed.cluster import Cluster
    from asr.distributed.launcher import launch
    from asr.evaluation.trained_job import RouteOptions
    from asr.runs.trust import open_config

    overrides = (overrides_for_other_data(args.data) if args.data else []) + args.override
    overrides += cli.precision_overrides(args.precision)
    config = open_config(folder, args.config, overrides, args.trust_code, reads_data=True)
    options = AuditOptions(
        split=args.split or (EVERYTHING if args.data else "train"),
        output=args.output,
        overwrite=args.overwrite,
        best=not args.load_last,
        min_score=args.min_score,
        shown=args.top,
        with_audio=not args.no_audio,
        is_new_corpus=bool(args.data),
        route=RouteOptions(args.window_seconds, args.vad),
        inputs=cli.named_files(args),
    )
    return launch(AuditJob(config, folder, options), Cluster.from_flags(args))


if __name__ == "__main__":
    cli.run(main)
