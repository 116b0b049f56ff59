"""What the commands share: their common flags, and how they end.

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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from asr.support.errors import InputError, RunError, explain_path
from asr.support.log import log_to_console

_BEAM_KEYS = (
    *("beam_size", "lm", "lm_weight", "word_score", "unknown_score", "spelling_weight"),
    *("hotword_score", "nbest"),
)
Options = TypeVar("Options")
_LARGEST = 10**9  # As seconds, the most that the libraries can wait for.


def run(main: Callable[[], int]) -> NoReturn:
    """Exit with 0 when done, 2 for wrong input, 1 for other failures, 128 + signal if stopped."""
    _use_utf8(main)
    log_to_console()
    try:
        status = main()
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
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
    """In the C locale Python cannot name a file such as `é.wav`, unless it starts in UTF-8 mode."""
    if sys.getfilesystemencoding() == "ascii" and main.__module__.endswith("__main__"):
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def make_parser(name: str, description: str | None, config: bool = True) -> argparse.ArgumentParser:
    """A parser with `--config`, required or not, and `--override`."""
    parser = argparse.ArgumentParser(f"asr {name}", description=description, allow_abbrev=False)
    parser.add_argument(
        "--config", required=config, help="a JSON or YAML file, or a bundled recipe such as digits"
    )
    add_override_flag(parser)
    return parser


def add_override_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--override",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY.PATH=VALUE",
        help="change settings; each value is read as JSON, else as text",
    )


def _parse_with_files(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Files may stand anywhere, also after the settings of `--override`."""
    words, after_override = [], False
    given = sys.argv[1:] if argv is None else argv
    for before, word in zip(["", *given], given):
        is_setting = bool(re.match(r"[\w.]+=", word)) and not os.path.isfile(word)  # noqa: PTH113
        after_override = before == "--override" or (after_override and is_setting)
        if word != "--override":
            words.append(f"--override={word}" if after_override else word)
    return parser.parse_intermixed_args(words)


def named_files(args: argparse.Namespace) -> list[str | Path]:
    """Every value on the command line that could be the path of an input."""
    values = [value for name, value in vars(args).items() if name != "output"]
    words = [word for value in values for word in (value if isinstance(value, list) else [value])]
    words += [override.partition("=")[2].strip('"') for override in getattr(args, "override", [])]
    return [word for word in words if isinstance(word, str | Path)]


def run_folder(checkpoint_path: Any, config: Any) -> Path:
    return Path(checkpoint_path or Path("runs") / Path(config).stem)


def options(kind: type[Options], args: argparse.Namespace) -> Options:
    """Fill a dataclass from the flags that have the names of its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(args).items() if name in names})


def run_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Make the parser of a command that uses a trained run's weights."""
    parser = make_parser(name, description, config=False)
    add_run_flags(parser)
    parser.add_argument("--load_last", action="store_true", help="the last weights, not the best")
    return parser


def parse_for_run(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Parse such a command's flags. `run` then has the arguments of `Run.open`."""
    takes_files = any(action.dest == "files" for action in parser._actions)
    args = _parse_with_files(parser, argv) if takes_files else parser.parse_args(argv)
    flags = vars(args)
    if not (args.checkpoint_path or args.config):
        parser.error("give --checkpoint_path, --config or both")
    if flags.get("data") == "":
        parser.error("--data is empty. Give the path of a corpus")
    search = [f"decode.{k}={json.dumps(flags[k])}" for k in _BEAM_KEYS if flags.get(k) is not None]
    asks_for_beam = search or any(map(flags.get, ("beam", "hotwords", "tune")))
    if asks_for_beam and flags.get("no_beam"):
        parser.error("--no_beam rules out the other flags of the beam search. Remove it or them")
    args.beam = True if asks_for_beam else False if flags.get("no_beam", True) else None
    args.inputs = named_files(args)
    args.run = {
        "path": run_folder(args.checkpoint_path, args.config),
        "overrides": [*args.override, *search, *precision_overrides(flags.get("precision"))],
        **{key: flags.get(key) for key in ("config", "trust_code", "data")},
    }
    return args


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint_path", help="the run folder (default: runs/<config name>)")
    parser.add_argument(
        "--trust_code", action="store_true", help="run the code that the run's config names"
    )


def add_output_flags(parser: argparse.ArgumentParser, meaning: str, **settings: Any) -> None:
    parser.add_argument("--output", type=Path, help=meaning, **settings)
    parser.add_argument(
        "--overwrite", action="store_true", help="replace output that exists or was edited"
    )


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="PATH", help="another corpus than the run's, in any layout"
    )


def add_text_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="one recording's text or subtitles; by default the file of its name beside each",
    )


def add_recording_flags(parser: argparse.ArgumentParser, formats: list[str]) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="audio, or a folder of it")
    parser.add_argument(
        "--format", type=str.lower, choices=formats, default=formats[0], help="default: %(default)s"
    )
    add_output_flags(parser, "a folder that gets a file a recording; by default, print")
    add_route_flags(parser)
    parser.add_argument("--disable_cuda", action="store_true", help="run on the CPU")


def add_manifest_flags(parser: argparse.ArgumentParser, min_score: float) -> None:
    """For a command that cuts recordings into utterances."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="audio, or a folder of it")
    add_output_flags(parser, "JSON lines", required=True, metavar="MANIFEST")
    parser.add_argument(
        "--min_score",
        type=at_least(0, float),
        default=min_score,
        help="leave out utterances with a lower score, from 0 to 1 (default: %(default)s)",
    )
    parser.add_argument(
        "--max_seconds",
        type=at_least(2, float),
        default=15.0,
        help="the longest utterance (default: %(default)s)",
    )
    add_route_flags(parser)
    add_rank_flags(parser)


def add_route_flags(parser: argparse.ArgumentParser) -> None:
    """For every command that runs a model over audio."""
    parser.add_argument(
        "--precision",
        choices=["fp32", "bf16", "fp16", "auto"],
        help="of the model's products; by default the run's optim.precision",
    )
    parser.add_argument(
        "--window_seconds",
        type=at_least(4, float),
        metavar="SECONDS",
        help="the most audio in one pass; by default 1.5 times the longest training utterance",
    )
    parser.add_argument(
        "--vad", choices=["silero"], help="a voice activity detector, to leave out music and noises"
    )


def precision_overrides(precision: str | None) -> list[str]:
    return [f"optim.precision={precision}"] if precision else []


def add_chunk_flag(parser: argparse._ActionsContainer, purpose: str) -> None:
    parser.add_argument("--chunk_seconds", type=at_least(0, float), metavar="SECONDS", help=purpose)


def add_beam_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("beam search", "Each flag but --no_beam implies --beam.")
    group.add_argument(
        "--beam", action="store_true", help="search as the run was tuned, else as its config says"
    )
    group.add_argument(
        "--no_beam", action="store_true", help="take the best path, though the run was tuned"
    )
    group.add_argument("--beam_size", type=at_least(1))
    group.add_argument("--lm", help="an ARPA or KenLM model of words, characters or pieces")
    group.add_argument("--lm_weight", type=at_least(0, float))
    group.add_argument("--word_score", type=float)
    group.add_argument("--unknown_score", type=float)
    group.add_argument("--spelling_weight", type=at_least(0, float))
    group.add_argument(
        "--hotwords", type=Path, metavar="FILE", help="words and phrases to favour, one a line"
    )
    group.add_argument("--hotword_score", type=at_least(0, float), help="for each of their letters")
    group.add_argument("--nbest", type=at_least(1), help="transcripts to report of each utterance")
    return group


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("ranks")
    group.add_argument(
        "--world_size", type=at_least(1), help="ranks to start: 1, or what torchrun or srun says"
    )
    group.add_argument("--disable_cuda", action="store_true", help="run on the CPU")
    group.add_argument("--dist_url", help="where ranks meet; by default a free loopback port")
    group.add_argument("--dist_backend", help="by default nccl on GPUs and gloo on CPUs")
    group.add_argument(
        "--timeout",
        type=at_least(1, float),
        default=600,
        metavar="SECONDS",
        help="stop the job when no rank gets on for this long (default: %(default)s)",
    )


def at_least(lowest: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) >= lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more, not {text}")
        if kind is float and value > _LARGEST:
            raise argparse.ArgumentTypeError(f"must be {_LARGEST:,} or less, not {text}")
        return value

    return number
