"""Parse a command's flags, and turn its outcome into an exit status.

Nothing heavy is imported here, so that `--help` answers at once.
"""

import argparse
import dataclasses
import io
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from asr.support import flags
from asr.support.errors import InputError, RunError, explain_path
from asr.support.log import log_to_console

Options = TypeVar("Options")


def run(main: Callable[[], int]) -> NoReturn:
    """Exit with 0 when done, 2 for wrong input, 1 for other failures, 128 + signal if stopped."""
    _use_utf8(main)
    log_to_console()
    try:
        status = main()
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: {explain_path(error)}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)


def _use_utf8(main: Callable[[], int]) -> None:
    """Restart in UTF-8 mode if the locale is C, in which Python cannot name a file `é.wav`."""
    if sys.getfilesystemencoding() == "ascii" and main.__module__.endswith("__main__"):
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def make_parser(name: str, summary: str | None, *members: flags.Flag) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"asr {name}", description=summary, allow_abbrev=False)
    flags.together(*members)(parser)
    return parser


def run_parser(name: str, summary: str | None, *members: flags.Flag) -> argparse.ArgumentParser:
    """Make the parser of a command that uses a trained run's weights."""
    return make_parser(name, summary, flags.RUN, flags.LOAD_LAST, *members)


def parse_for_run(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Parse flags that include `flags.RUN`. `args.run` then holds the arguments of `Run.open`."""
    argv = sys.argv[1:] if argv is None else argv
    takes_files = any(action.dest == "files" for action in parser._actions)
    args = _parse_with_files(parser, argv) if takes_files else parser.parse_args(argv)
    add_run_arguments(parser, args)
    return args


def add_run_arguments(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    values = vars(args)
    if not (args.checkpoint_path or args.config):
        parser.error("give --checkpoint_path, --config or both")
    if values.get("data") == "":
        parser.error("--data is empty. Give the path of a corpus")
    keys = [key for key in flags.DECODE_KEYS if values.get(key) is not None]
    search = [f"decode.{key}={json.dumps(values[key])}" for key in keys]
    asks_for_beam = search or any(map(values.get, ("beam", "hotwords", "tune")))
    if asks_for_beam and values.get("no_beam"):
        parser.error("--no_beam rules out the other flags of the beam search. Remove it or them")
    args.beam = True if asks_for_beam else False if values.get("no_beam", True) else None
    args.inputs = _possible_inputs(args)
    overrides = [*args.override, *search, *precision_overrides(values.get("precision"))]
    if language := values.get("language"):
        overrides.append(
            f"data.text.language={json.dumps(None if language == 'auto' else language)}"
        )
    args.run = {
        "path": run_folder(args.checkpoint_path, args.config),
        "overrides": overrides,
        **{key: values.get(key) for key in ("config", "trust_code", "data")},
    }


def _parse_with_files(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parse so that files may stand anywhere, also after the settings of `--override`."""
    words, after_override = [], False
    for before, word in zip(["", *argv], argv):
        is_setting = bool(re.match(r"[\w.]+=", word)) and not os.path.isfile(word)  # noqa: PTH113
        after_override = before == "--override" or (after_override and is_setting)
        if word != "--override":
            words.append(f"--override={word}" if after_override else word)
    return parser.parse_intermixed_args(words)


def _possible_inputs(args: argparse.Namespace) -> list[str | Path]:
    """List every value on the command line that could be the path of an input."""
    values = [value for name, value in vars(args).items() if name != "output"]
    words = [word for value in values for word in (value if isinstance(value, list) else [value])]
    words += [override.partition("=")[2].strip('"') for override in args.override]
    return [word for word in words if isinstance(word, str | Path)]


def run_folder(checkpoint_path: Any, config: Any) -> Path:
    return Path(checkpoint_path or Path("runs") / Path(config).stem)


def precision_overrides(precision: str | None) -> list[str]:
    return [f"optim.precision={precision}"] if precision else []


def stream_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return those of a stream's settings that the flags give."""
    given = {name: getattr(args, name) for name in ("chunk_seconds", "pause_seconds")}
    return {name: value for name, value in given.items() if value is not None}


def options(kind: type[Options], args: argparse.Namespace) -> Options:
    """Fill a dataclass from the flags that have the names of its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(args).items() if name in names})
