"""Learn word pieces from a config's training text, and write tokens and lexicon files."""

from pathlib import Path

from asr.runs.outputs import check_outputs
from asr.support import cli, defaults, flags
from asr.support.errors import InputError
from asr.support.files import write_output

_FLAGS = (
    flags.CONFIG,
    flags.option("--num_pieces", "the pieces to learn", flags.at_least(1), defaults.NUM_PIECES),
    flags.output("a folder for the three files (default: write data.tokens and data.lexicon)"),
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("wordpieces", __doc__, *_FLAGS).parse_args(argv)

    from asr.data.protocol import open_dataset
    from asr.runs.run import load_config
    from asr.text.pieces import train_pieces

    config = load_config(args.config, args.override)
    if args.output:
        tokens, lexicon = args.output / "tokens.txt", args.output / "lexicon.txt"
    elif config.data.tokens and config.data.lexicon:
        tokens, lexicon = Path(config.data.tokens), Path(config.data.lexicon)
    else:
        raise InputError("Give --output, or set data.tokens and data.lexicon in the config.")
    paths = (tokens, lexicon, tokens.with_name(f"{tokens.stem}.model"))
    check_outputs(paths, args.overwrite, [args.config])

    without_tokens = config.data.model_copy(update={"tokens": None, "lexicon": None})
    data = open_dataset(without_tokens, config.seed, evaluation=config.evaluation)
    model = train_pieces(
        data.texts(), args.num_pieces, config.data.piece_algorithm, tags=data.tags()
    )
    check_outputs(paths, True, data.inputs())
    words = sorted({word for text in data.texts() for word in text.split()})
    write_output(tokens, "".join(f"{piece}\n" for piece in model.pieces))
    write_output(lexicon, "".join(f"{word} {' '.join(model.encode(word))}\n" for word in words))
    write_output(paths[2], model.serialised)
    print(f"Wrote {len(model.pieces):,} pieces to {tokens} and {len(words):,} words to {lexicon}.")
    print(f"The sentencepiece model is {paths[2]}.")
    return 0


if __name__ == "__main__":
    cli.run(main)
