"""Read all of a config's data, and report what is wrong with it before training does."""

from collections.abc import Sequence

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("check", __doc__)
    parser.add_argument("--splits", nargs="+", help="by default, all that the corpus has")
    args = parser.parse_args(argv)

    from asr.curation.survey import survey
    from asr.reporting.corpus import describe_findings, describe_split
    from asr.runs.run import load_config

    splits, findings = survey(load_config(args.config, args.override), args.splits)
    for split in splits:
        print(describe_split(split))
    print(describe_findings(findings))
    return 2 if findings else 0


if __name__ == "__main__":
    cli.run(main)
