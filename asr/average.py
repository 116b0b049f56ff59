"""Average the weights of a run's kept checkpoints into a new run folder."""

from pathlib import Path

from asr.runs.folder import RunFolder
from asr.support import cli, flags

_FLAGS = (
    flags.option("--checkpoint_path", "the run folder", Path, required=True),
    flags.option("--last", "average the last N (default: all)", flags.at_least(2), metavar="N"),
    flags.output("the new run folder (default: `average` in the run folder)"),
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("average", __doc__, *_FLAGS).parse_args(argv)

    from asr.runs.derived import average_run

    output = args.output or RunFolder(args.checkpoint_path).average
    used = average_run(args.checkpoint_path, output, args.last, args.overwrite)
    print(f"Averaged {len(used)} checkpoints, {used[-1].name} to {used[0].name}, into {output}.")
    return 0


if __name__ == "__main__":
    cli.run(main)
