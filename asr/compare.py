"""Test whether two evaluations of the same utterances differ."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from asr.runs.folder import RunFolder
from asr.runs.outputs import check_outputs
from asr.support import cli
from asr.support.files import as_json, write_output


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
    cli.add_output_flags(parser, "a JSON file for the result")
    args = parser.parse_args(argv)

    from asr.reporting.comparison import compare, describe, files_of

    inputs = [*files_of(args.first), *files_of(args.second)]
    check_outputs([args.output] if args.output else [], args.overwrite, inputs)
    found = compare(args.first, args.second, args.changed)
    for side, scored in found["scored"].items():
        scored["of"] = _whose_weights(getattr(args, side), scored["weights"])
    print(describe(found))
    if args.output:
        write_output(args.output, as_json(found, indent=1))
    return 0


def _whose_weights(evaluation: Path, weights: str | None) -> str | None:
    """Which weights of its run an evaluation is of, if it lies in that run's folder."""
    folder = evaluation.resolve().parent if evaluation.is_file() else evaluation.resolve()
    run = RunFolder(folder.parent.parent)
    if folder.parent != run.evaluations or not run.holds_a_run():
        return None

    from asr.runs.scores import RunScores

    return RunScores(run).whose(weights)


if __name__ == "__main__":
    cli.run(main)
