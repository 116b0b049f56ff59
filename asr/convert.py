"""Make a run folder of a Hugging Face CTC model, with its head and its tokens."""

import argparse
import json
from collections.abc import Sequence

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("asr convert", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--model", required=True, metavar="NAME_OR_FOLDER", help="such as facebook/mms-1b-all"
    )
    cli.add_output_flags(parser, "the run folder", required=True, metavar="RUN")
    parser.add_argument(
        "--language", help="whose adapters and head an MMS model takes, such as quy"
    )
    cli.add_override_flag(parser)
    args = parser.parse_args(argv)

    from asr.runs.derived import convert

    language = [f"model.language={json.dumps(args.language)}"] if args.language else []
    tokenizer = convert(args.model, args.output, language + args.override, args.overwrite)
    print(f"{args.output} holds {args.model}, with {tokenizer.num_tokens:,} tokens.")
    return 0


if __name__ == "__main__":
    cli.run(main)
