"""Declare command-line flags, and define once each flag that several commands take."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from asr.support import defaults

Flag = Callable[[Any], object]  # Adds one or more arguments to a parser or an argument group.

_LARGEST = 10**9  # As seconds, the most that the libraries can wait for.


def option(name: str, meaning: str, kind: Any = None, default: Any = None, **settings: Any) -> Flag:
    """Declare an argument that takes a value. Its help shows the default, unless that is a list."""
    if isinstance(default, str | int | float):
        meaning += " (default: %(default)s)"
    settings |= {"help": meaning, "type": kind, "default": default}
    return lambda parser: parser.add_argument(name, **settings)


def switch(name: str, meaning: str, action: str = "store_true", **settings: Any) -> Flag:
    return lambda parser: parser.add_argument(name, help=meaning, action=action, **settings)


def seconds(name: str, meaning: str, lowest: int, default: float | None = None) -> Flag:
    return option(name, meaning, at_least(lowest, float), default, metavar="SECONDS")


def together(*members: Flag) -> Flag:
    return lambda parser: [add(parser) for add in members]


def section(title: str, *members: Flag, note: str | None = None) -> Flag:
    """List these flags under a title of their own in the help."""
    return lambda parser: together(*members)(parser.add_argument_group(title, note))


def one_of(*members: Flag) -> Flag:
    """Allow at most one of these flags."""
    return lambda parser: together(*members)(parser.add_mutually_exclusive_group())


def at_least(lowest: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) >= lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more, not {text}")
        if kind is float and value > _LARGEST:
            raise argparse.ArgumentTypeError(f"must be {_LARGEST:,} or less, not {text}")
        return value

    return number


OVERRIDE = option(
    "--override",
    "change keys of the config; each value is read as JSON, else as text",
    default=[],
    nargs="+",
    action="extend",
    metavar="KEY.PATH=VALUE",
)
_config = functools.partial(option, "--config", "a JSON or YAML file, or a recipe such as digits")
CONFIG = together(_config(required=True), OVERRIDE)
RUN_FOLDER = option("--checkpoint_path", "the run folder (default: runs/<config name>)")
TRUST_CODE = switch("--trust_code", "allow the code that the run's config names to run")
LOAD_LAST = switch("--load_last", "use the last weights instead of the best")


def run(folder: Flag = RUN_FOLDER) -> Flag:
    """Declare the flags that open a run."""
    return together(_config(), OVERRIDE, folder, TRUST_CODE)


RUN = run()
DATA = option("--data", "use this corpus, in any layout, instead of the run's", metavar="PATH")
KEEP = option("--keep", "a corpus of speech that must stay as good as it is", metavar="DATA")
SPLITS = option("--splits", "the splits to read (default: all that the corpus has)", nargs="+")
TEXT = option(
    "--text",
    "the text or subtitles of one recording (default: the file of the same name beside each)",
    Path,
    metavar="FILE",
)
NO_AUDIO = switch("--no_audio", "leave the recordings off the page")
CHUNK_SECONDS = seconds(
    "--chunk_seconds",
    f"stream the audio in chunks this long (default in a stream: {defaults.CHUNK_SECONDS}, or "
    f"{defaults.RERUN_SECONDS:g} for a model that was not trained to stream)",
    lowest=0,
)
PAUSE_SECONDS = seconds(
    "--pause_seconds",
    f"end an utterance at a pause this long (default: {defaults.PAUSE_SECONDS})",
    lowest=0,
)
_FILES = option("files", "an audio file, or a folder of them", nargs="+", metavar="FILE")
DISABLE_CUDA = switch("--disable_cuda", "run on the CPU")

# Every command that runs a model over audio takes these.
INFERENCE = together(
    option(
        "--precision",
        "the precision of the model's matrix products (default: the run's optim.precision)",
        choices=["fp32", "bf16", "fp16", "auto"],
    ),
    seconds(
        "--window_seconds",
        "the most audio in one pass (default: 1.5 times the longest training utterance, and 30 for "
        "Whisper)",
        lowest=4,
    ),
    option(
        "--language", "a code such as cs for Whisper, or auto to detect it (default: the run's)"
    ),
    option("--vad", "skip music and noise with this voice activity detector", choices=["silero"]),
)


_STYLE = defaults.SubtitleStyle()
SUBTITLES = section(
    "subtitles",
    option("--line_length", "the most characters in a line", at_least(1), _STYLE.line_length),
    option("--lines", "the most lines in a cue", at_least(1), _STYLE.lines),
    seconds(
        "--min_cue_seconds", "show a cue this long if there is time", 0, _STYLE.min_cue_seconds
    ),
    seconds("--max_cue_seconds", "show no cue for longer", 1, _STYLE.max_cue_seconds),
)


def ranks(default: str) -> Flag:
    timeout = defaults.TIMEOUT_SECONDS
    return section(
        "ranks",
        option("--world_size", f"ranks to start (default: {default})", at_least(1)),
        DISABLE_CUDA,
        option("--dist_url", "the address at which ranks meet (default: a free loopback port)"),
        option("--dist_backend", "how ranks communicate (default: nccl on GPUs, gloo on CPUs)"),
        seconds("--timeout", "stop if no rank progresses for this long", 1, timeout),
    )


RANKS = ranks("1, or as torchrun or srun says")
# Each of these keys of `decode` has a flag of its name, with this help and type.
DECODE_KEYS = {
    "beam_size": ("the hypotheses to keep at each frame", at_least(1)),
    "lm": ("an ARPA or KenLM language model of words, characters or pieces", str),
    "lm_weight": ("the weight of the language model's log probability", at_least(0, float)),
    "word_score": ("the score to add for each word", float),
    "unknown_score": ("the score to add for each word that the language model lacks", float),
    "spelling_weight": ("the weight of an unknown word's spelling", at_least(0, float)),
    "hotword_score": ("the score to add for each letter of a hotword", at_least(0, float)),
    "nbest": ("the transcripts to report for each utterance", at_least(1)),
}


def beam_search(*more: Flag) -> Flag:
    return section(
        "beam search",
        switch("--beam", "search with the run's tuned settings, else with those of its config"),
        switch("--no_beam", "take the best path, even if the run has a tuned search"),
        option("--hotwords", "words and phrases to favour, one a line", Path, metavar="FILE"),
        *(option(f"--{key}", meaning, kind) for key, (meaning, kind) in DECODE_KEYS.items()),
        *more,
        note="Each flag but --no_beam implies --beam.",
    )


def split(default: str) -> Flag:
    return option("--split", f"the split to read (default: {default}, or all of --data)")


def output(meaning: str, default: str | None = None, **settings: Any) -> Flag:
    overwrite = switch("--overwrite", "replace output that exists or was edited")
    return together(option("--output", meaning, Path, default, **settings), overwrite)


def output_format(names: Sequence[str]) -> Flag:
    """Declare `--format`, whose default is the first name."""
    return option("--format", "the format to write", str.lower, names[0], choices=names)


def recordings(*formats: str) -> Flag:
    """Declare the flags of a command that gives one result for each recording."""
    folder = output("write a file for each recording into this folder (default: print the results)")
    return together(_FILES, output_format(formats), folder, INFERENCE, DISABLE_CUDA, SUBTITLES)


def manifest(min_score: float) -> Flag:
    """Declare the flags of a command that cuts recordings into utterances."""
    return together(
        _FILES,
        output("the JSON lines file to write", required=True, metavar="MANIFEST"),
        option("--min_score", "the lowest score to keep, 0 to 1", at_least(0, float), min_score),
        seconds("--max_seconds", "the longest utterance to cut", lowest=2, default=15.0),
        INFERENCE,
        RANKS,
    )
