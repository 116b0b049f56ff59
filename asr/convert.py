"""Make a run folder of a Hugging Face CTC model, with its head and its tokens."""

import json

from asr.support import cli, flags

_FLAGS = (
    flags.option("--model", "a folder, or a name such as facebook/mms-1b-all", required=True),
    flags.output("the run folder to write", required=True, metavar="RUN"),
    flags.option("--language", "take an MMS model's adapters and head for this code, such as quy"),
    flags.OVERRIDE,
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("convert", __doc__, *_FLAGS).parse_args(argv)

    from asr.runs.derived import convert

    language = [f"model.language={json.dumps(args.language)}"] if args.language else []
    tokenizer = convert(args.model, args.output, language + args.override, args.overwrite)
    print(f"{args.output} holds {args.model}, with {tokenizer.num_tokens:,} tokens.")
    return 0


if __name__ == "__main__":
    cli.run(main)
