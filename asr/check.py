"""Read all of a config's data, and report what is wrong with it before training does."""

from asr.support import cli, flags


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("check", __doc__, flags.CONFIG, flags.SPLITS).parse_args(argv)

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
