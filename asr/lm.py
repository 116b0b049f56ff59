"""Estimate an n-gram language model from text files or a run's training text."""

import argparse
import functools
import os
from collections.abc import Iterable
from pathlib import Path

from asr.runs.outputs import check_outputs
from asr.support import cli, defaults, flags
from asr.support.errors import InputError
from asr.support.files import writing
from asr.support.flags import at_least, option
from asr.support.log import log

_text_files = functools.partial(option, kind=Path, nargs="+", metavar="FILE")
_FLAGS = (
    flags.RUN,
    _text_files("--text", "text to learn from: a sentence a line, plain or gzipped"),
    flags.switch("--interpolate", "mix in a model of the training transcripts"),
    option("--text_weight", "--text's share of the mix (default: the best on validation)", float),
    _text_files("--validation", "text to score (default: the validation transcripts)", default=[]),
    option(
        "--unit",
        "what the model counts (default: words, or characters in a script without spaces)",
        choices=["words", "characters", "pieces"],
    ),
    option(
        "--num_pieces",
        f"the pieces to learn (default: use the run's pieces, else learn {defaults.NUM_PIECES})",
        at_least(1),
    ),
    option(
        "--order",
        "the longest n-gram (default: decode.lm_order; without it, or with --unit, 3 words, "
        "4 pieces or 6 characters)",
        int,
        choices=range(1, 13),
        metavar="1..12",
    ),
    option(
        "--prune",
        "drop n-grams seen at most this often: a count for each order, such as 0 1 1",
        at_least(0),
        default=[0],
        nargs="+",
        metavar="COUNT",
    ),
    flags.output("the ARPA file to write; gzipped if named .gz", required=True),
)


def main(argv: list[str] | None = None) -> int:
    args = _parse(argv)
    check_outputs([args.output], args.overwrite, args.inputs)
    with writing(args.output):  # Fail before the work, which may take many minutes.
        args.output.parent.mkdir(parents=True, exist_ok=True)
    if args.output.is_dir() or not (args.output.exists() or os.access(args.output.parent, os.W_OK)):
        raise InputError(f"{args.output} cannot be written. Give a file as --output.")

    from asr.data.dataset import Data
    from asr.data.protocol import open_dataset
    from asr.decoding.lm import from_text
    from asr.runs.run import Run, load_config

    run = Run.open(**args.run) if args.checkpoint_path else None
    config = run.config if run else load_config(args.config, args.override)

    @functools.cache
    def data() -> Data:
        if run:
            return run.data
        return open_dataset(config.data, config.seed, evaluation=config.evaluation)

    texts: list[Iterable[str]] = [from_text.lines_of(args.text)] if args.text else []
    if args.interpolate or not args.text:
        texts.append(data().texts())
    validation: Iterable[str] = from_text.lines_of(args.validation)
    try:
        if not args.validation:
            validation = list(data().texts(config.evaluation.validation_sets[0], training=False))
    except InputError as error:
        log.info(f"There is no perplexity without a validation text (see --validation). {error}")

    if data.cache_info().currsize:
        check_outputs([args.output], True, data().inputs())

    args.order = args.order or (None if args.unit else config.decode.lm_order)
    args.reads_files = bool(args.text or args.validation)
    options = cli.options(from_text.LmOptions, args)
    model, unit = from_text.estimate_lm(
        texts, validation, lambda: (run or data()).tokenizer, options
    )
    from_text.write_lm(args.output, model)
    print(f"Wrote a {len(model.sizes)}-gram model to {args.output}.")
    print(from_text.describe(model, unit, args.interpolate))
    return 0


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.make_parser("lm", __doc__, *_FLAGS)
    args = cli.parse_for_run(parser, argv)
    args.interpolate |= args.text_weight is not None
    args.unit = args.unit or (args.num_pieces and "pieces")
    if args.interpolate and not args.text:
        parser.error("there is only the training text, and nothing to mix it with. Give --text")
    if args.text_weight is not None and not 0 <= args.text_weight <= 1:
        parser.error("--text_weight must be from 0 to 1")
    if args.num_pieces and args.unit != "pieces":
        parser.error(f"--num_pieces does not go with --unit {args.unit}. Remove one")
    if args.prune != sorted(args.prune):
        parser.error("--prune's counts must not fall, since an n-gram needs its shorter ones")
    return args


if __name__ == "__main__":
    cli.run(main)
