"""Rank a corpus by how likely each transcript is wrong, with a page to listen on."""

from asr.support import cli, flags
from asr.support.flags import at_least, option

_FLAGS = (
    flags.DATA,
    flags.split("train"),
    flags.output("JSON lines, with an .html and an .exclude.txt beside them", "audit.jsonl"),
    option("--min_suspicion", "the lowest score to list for data.exclude", at_least(0, float), 8.0),
    option("--top", "the transcripts to show on the page", at_least(1), 50),
    flags.NO_AUDIO,
    flags.INFERENCE,
    flags.RANKS,
)


def main(argv: list[str] | None = None) -> int:
    args = cli.parse_for_run(cli.run_parser("audit", __doc__, *_FLAGS), argv)

    from asr.curation.auditing import Audit, AuditOptions
    from asr.distributed.launcher import launch_command
    from asr.runs.run import Run

    args.run["overrides"].append("data.exclude=null")  # Score what an earlier audit excluded too.
    return launch_command(Audit(Run.open(**args.run), cli.options(AuditOptions, args)), args)


if __name__ == "__main__":
    cli.run(main)
