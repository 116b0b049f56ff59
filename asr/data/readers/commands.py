"""Parse the shell commands of `wav.scp` and Lhotse. A command that only decodes is never run."""

import os
import re
import shlex
from pathlib import Path

from asr.data.readers.source import Source
from asr.data.utterance import Audio

# These options of each program only choose the output's format: switches, then those with a value.
_FORMAT_OPTIONS = {
    "cat": ("", ""),
    "flac": ("--decode --stdout --silent --totally-silent", ""),
    "sph2pipe": ("-p", "-f -c -t"),
    "sox": ("-q -D -G -V0 -V1 -V2", "-t -r -b -e -c --type --rate --bits --encoding --channels"),
    "ffmpeg": (
        "-y -nostdin -hide_banner -vn -nostats",
        "-i -f -ar -ac -ab -acodec -c:a -loglevel -v -threads -map_metadata",
    ),
}


def audio_from_command(command: str, source: Source, listed_in: Path, origin: str) -> Audio | None:
    """Return the command's audio, or report it and return None if it must run and may not."""
    command = command.strip().removesuffix("|").strip()
    if audio := _as_plain_file(command):
        path = source.expand_variables(audio.source)
        if "$" not in path[1:]:  # `locate` drops a placeholder at the start.
            return audio._replace(source=source.locate(path, listed_in))
    if not source.config.allow_commands:
        message = (
            f"its audio comes from the command `{command}`. If you trust this corpus, set "
            "data.allow_commands to run it."
        )
        source.reject(origin, message, "command not allowed")
        return None
    return Audio(command, kind="command", place=_working_folder(command, source, listed_in))


def _as_plain_file(command: str) -> Audio | None:
    try:
        program, *words = shlex.split(command)
    except ValueError:
        return None
    program = Path(program).name
    if program not in _FORMAT_OPTIONS or re.search(r"[|;&<>`*]|\$(?!\w|\{\w+\})", command):
        return None
    switches, valued = (names.split() for names in _FORMAT_OPTIONS[program])
    options, rest, remaining = {}, [], iter(words)
    for word in remaining:
        if word in valued:
            options[word] = next(remaining, "")
        elif program == "sox" and word[:2] in valued and word[2:].isdigit():
            options[word[:2]] = word[2:]
        elif word not in switches and not (program == "flac" and re.fullmatch("-[cds]+", word)):
            rest.append(word)

    if any("$" in value for option, value in options.items() if option != "-i"):
        return None
    channel = None
    if program == "ffmpeg":
        rest = [options.get("-i", "-")] if rest in (["-"], ["pipe:"], ["pipe:1"]) else []
    elif program == "sox":
        # What follows the output is effects. Picking a channel is the one that changes no sample.
        if len(rest) == 4 and rest[2] == "remix" and rest[3].isdigit():
            channel, rest = int(rest[3]) - 1, rest[:2]
        rest = rest[:1] if rest[1:] == ["-"] and options.get("-t") != "raw" else []
    elif program == "sph2pipe" and options.get("-c") in ("1", "2"):
        channel = int(options["-c"]) - 1
    if len(rest) != 1 or rest[0].startswith("-") or "://" in rest[0]:
        return None
    if program == "sph2pipe" and "-t" in options:
        span = re.fullmatch(r"(\d+\.?\d*):(\d+\.?\d*)", options["-t"])
        return span and Audio(rest[0], float(span[1]), float(span[2]) - float(span[1]), channel)
    return Audio(rest[0], channel=channel)


def _working_folder(command: str, source: Source, listed_in: Path) -> str:
    """Return the folder from which a relative path in the command exists."""
    for word in command.split():
        for folder in source.search_order(listed_in):
            if not word.startswith("/") and os.path.isfile(f"{folder}/{word}"):  # noqa: PTH113
                return folder
    return source.config.audio_root or str(listed_in.parent)
