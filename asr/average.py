"""Average the weights of a run's kept checkpoints into a new run folder."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from asr.runs.folder import RunFolder
from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("asr average", description=__doc__, allow_abbrev=False)
    parser.add_argument("--checkpoint_path", type=Path, required=True, help="the run folder")
    parser.add_argument("--last", type=cli.at_least(2), metavar="N", help="default: all kept")
    cli.add_output_flags(parser, "default: the run's folder `average`")
    args = parser.parse_args(argv)

    from asr.runs.derived import average_run

    output = args.output or RunFolder(args.checkpoint_path).average
    used = average_run(args.checkpoint_path, output, args.last, args.overwrite)
    print(f"Averaged {len(used)} checkpoints, {used[-1].name} to {used[0].name}, into {output}.")
    return 0


if __name__ == "__main__":
    cli.run(main)
