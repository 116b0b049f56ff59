"""Make a run folder of a Hugging Face model, with its head and its tokens."""

from asr.support import cli, flags

_FLAGS = (
    flags.option(
        "--model", "a folder, or a name such as nvidia/parakeet-tdt-0.6b-v3", required=True
    ),
    flags.output("the run folder to write", required=True, metavar="RUN"),
    flags.option(
        "--language",
        "a code such as en: that of the text, which Whisper is told, or of MMS's adapters",
    ),
    flags.OVERRIDE,
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("convert", __doc__, *_FLAGS).parse_args(argv)

    from asr.runs.derived import convert

    tokenizer = convert(args.model, args.output, args.override, args.overwrite, args.language)
    print(f"{args.output} holds {args.model}, with {tokenizer.num_tokens:,} tokens.")
    return 0


if __name__ == "__main__":
    cli.run(main)
