"""Test whether an evaluation differs from another, or from another system's transcripts."""

from collections.abc import Collection
from pathlib import Path

from asr.runs.folder import RunFolder
from asr.runs.outputs import check_outputs
from asr.support import cli, flags
from asr.support.files import as_json, write_output
from asr.support.flags import at_least, option

_FLAGS = (
    option("first", "a folder that asr.evaluate wrote", Path),
    option("second", "another, or a file or folder of any system's transcripts", Path),
    flags.one_of(
        flags.switch("--normalised", "always compare without case and punctuation"),
        flags.switch("--as_written", "never do so (default: only if the styles may differ)"),
    ),
    option("--language", "the code whose rules normalise the texts (default: the evaluation's)"),
    option("--changed", "the most improved and most worsened utterances to show", at_least(0), 3),
    flags.output("write the result to this JSON file too"),
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("compare", __doc__, *_FLAGS).parse_args(argv)

    from asr.reporting.comparison import compare, describe, files_of

    inputs = [*files_of(args.first), *files_of(args.second)]
    check_outputs([args.output] if args.output else [], args.overwrite, inputs)
    normalised = True if args.normalised else False if args.as_written else None
    comparison = compare(args.first, args.second, args.changed, normalised, args.language, _read)
    for side, scored in comparison["scored"].items():
        scored["of"] = _whose_weights(getattr(args, side), scored["weights"])
    print(describe(comparison))
    if args.output:
        write_output(args.output, as_json(comparison, indent=1))
    return 0


def _read(path: Path, ids: Collection[str]) -> dict[str, str]:
    from asr.evaluation.other_systems import read_transcripts  # It waits for PyTorch.

    return read_transcripts(path, ids)


def _whose_weights(evaluation: Path, weights: str | None) -> str | None:
    """Name the weights that an evaluation scored, if it is inside its run's folder."""
    folder = evaluation.resolve().parent if evaluation.is_file() else evaluation.resolve()
    run = RunFolder(folder.parent.parent)
    if folder.parent != run.evaluations or not run.holds_a_run():
        return None

    from asr.runs.scores import RunScores

    return RunScores(run).classify_weights(weights)


if __name__ == "__main__":
    cli.run(main)
