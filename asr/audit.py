"""Rank a corpus by how likely each transcript is wrong, with a page to listen on."""

from collections.abc import Sequence

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.run_parser("audit", __doc__)
    cli.add_data_flag(parser)
    parser.add_argument("--split", help="default: train, or with --data all of that corpus")
    meaning = "JSON lines, with an .html and an .exclude.txt beside it (default: %(default)s)"
    cli.add_output_flags(parser, meaning, default="audit.jsonl", metavar="FILE")
    parser.add_argument(
        "--min_suspicion",
        type=cli.at_least(0, float),
        default=8.0,
        help="the score from which a transcript is listed for data.exclude (default: %(default)s)",
    )
    parser.add_argument(
        "--top", type=cli.at_least(1), default=50, help="shown on the page (default: %(default)s)"
    )
    parser.add_argument("--no_audio", action="store_true", help="leave the recordings off the page")
    cli.add_route_flags(parser)
    cli.add_rank_flags(parser)
    args = cli.parse_for_run(parser, argv)

    from asr.curation.auditing import Audit, AuditOptions
    from asr.distributed.launcher import launch_command
    from asr.runs.run import Run

    args.run["overrides"].append("data.exclude=null")  # What an audit left out is judged anew.
    return launch_command(Audit(Run.open(**args.run), cli.options(AuditOptions, args)), args)


if __name__ == "__main__":
    cli.run(main)
