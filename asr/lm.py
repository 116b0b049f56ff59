"""Estimate an n-gram language model from text files or a run's training text."""

import argparse
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from asr.runs.outputs import check_outputs
from asr.support import cli
from asr.support.errors import InputError
from asr.support.files import writing
from asr.support.log import log


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    check_outputs([args.output], args.overwrite, args.inputs)
    with writing(args.output):  # Before the work, which may take many minutes.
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
        return (
            run.data
            if run
            else open_dataset(config.data, config.seed, evaluation=config.evaluation)
        )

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

    order = args.order or (None if args.unit else config.decode.lm_order)
    options = from_text.LmOptions(
        args.unit,
        order,
        args.num_pieces,
        args.prune,
        args.text_weight,
        bool(args.text or args.validation),
    )
    model, unit = from_text.estimate_lm(
        texts, validation, lambda: run.tokenizer if run else data().tokenizer, options
    )
    from_text.write_lm(args.output, model)
    print(f"Wrote a {len(model.sizes)}-gram model to {args.output}.")
    print(from_text.describe(model, unit, args.interpolate))
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.make_parser("lm", __doc__, config=False)
    cli.add_run_flags(parser)
    parser.add_argument(
        "--text", nargs="+", type=Path, metavar="FILE", help="a sentence a line, plain or gzipped"
    )
    parser.add_argument(
        "--interpolate", action="store_true", help="mix in a model of the training transcripts"
    )
    parser.add_argument(
        "--text_weight", type=float, help="--text's share of that mix (default: best on validation)"
    )
    parser.add_argument(
        "--validation",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="text to measure the model on (default: the validation split's transcripts)",
    )
    parser.add_argument(
        "--unit",
        choices=["words", "characters", "pieces"],
        help="default: words, or characters in a script without spaces",
    )
    parser.add_argument(
        "--num_pieces", type=cli.at_least(1), help="to learn (default: the run's pieces, else 1000)"
    )
    parser.add_argument(
        "--order",
        type=int,
        choices=range(1, 13),
        metavar="1..12",
        help="default: decode.lm_order; else, or with --unit, 3 words, 4 pieces or 6 characters",
    )
    parser.add_argument(
        "--prune",
        nargs="+",
        type=cli.at_least(0),
        default=[0],
        metavar="COUNT",
        help="leave out n-grams seen no more often: a count for each order, such as 0 1 1",
    )
    cli.add_output_flags(parser, "the ARPA file to write; gzipped if named .gz", required=True)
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
