"""The `asr` script, for which `asr NAME ...` is the same as `python -m asr.NAME ...`."""

import importlib
import sys

from asr.support.cli import run
from asr.support.errors import InputError, suggest

COMMANDS = (
    *("adapt", "check", "wordpieces", "pack", "train", "sweep", "report", "average", "convert"),
    *("lm", "evaluate", "compare", "transcribe", "align", "segment", "label", "audit", "export"),
    "serve",
)


def _dispatch() -> int:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print("usage: asr COMMAND [--help]\n")
        for command in COMMANDS:
            print(f"  {command:12}{importlib.import_module(f'asr.{command}').__doc__}")
        return 0
    if name not in COMMANDS:
        raise InputError(f"Unknown command {name}. {suggest(name, COMMANDS)}")
    return importlib.import_module(f"asr.{name}").main(sys.argv[2:])


def main() -> None:
    run(_dispatch)


if __name__ == "__main__":
    main()
