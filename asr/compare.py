"""Test whether two evaluations of the same utterances differ."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from asr.support import cli
from asr.support.files import as_json, refuse_to_replace, write_output


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("asr compare", description=__doc__, allow_abbrev=False)
    for name in ("first", "second"):
        parser.add_argument(name, type=Path, help="a folder that asr.evaluate wrote")
    parser.add_argument(
        "--changed",
        type=cli.at_least(0),
        default=3,
        metavar="N",
        help="show the N utterances that gained most, and that lost most (default: %(default)s)",
    )
    parser.add_argument("--output", type=Path, help="a JSON file for the result")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that exists")
    args = parser.parse_args(argv)
    refuse_to_replace([args.output] if args.output else [], args.overwrite)

    from asr.reporting.comparison import compare, describe

    found = compare(args.first, args.second, args.changed)
    print(describe(found))
    if args.output:
        write_output(args.output, as_json(found, indent=1))
    return 0


if __name__ == "__main__":
    cli.run(main)
