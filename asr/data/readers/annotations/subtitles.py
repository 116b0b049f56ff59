"""Read SubRip and WebVTT subtitles with srt and webvtt-py, keeping only the spoken words."""

import collections
import html
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from asr.data.readers.annotations.tier import Annotation, Tier
from asr.support.errors import InputError
from asr.support.files import read_text
from asr.support.imports import import_extra
from asr.text.scripts import joins_without_space

_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]+)>")
# Other words in angle brackets, such as <unk>, are tags of the text.
_MARKUP = re.compile(
    r"<rt>.*?(?:</rt>|(?=</ruby>))"  # A reading aid above the text.
    r"|</?(?:b|i|u|s|c|v|em|strong|font|span|lang|ruby)(?:[.\s][^>]*)?>"
    r"|<[\d:.]+>"  # A word's time.
    r"|\{\\[^}]*\}|\{/?[biu]\}|\{[A-Za-z]:[^}]*\}"  # SubStation's and MicroDVD's styles.
    r"|[♪♫♬♩]",
    re.IGNORECASE,
)
_LINE_BREAK = re.compile(r"\n|\\[Nn]|<br\s*/?>", re.IGNORECASE)
_TURN = re.compile(r"^(?:[-‐–—](?!\d)|>>+)\s*")
_NAME = re.compile(r"([^\W\d][^:：!?\"]{0,59})(?::(?:\s+|$)|：\s*)|\[([^\W\d][^\]]{0,59})\]\s+")
_MOST_NAME_WORDS = 6
_DESCRIPTION = re.compile(r"^\([^()]*\)\s*")
_TIMES = re.compile(r"\s*[\d:,.]*\d:\d[\d:,.]*\s*[-–—]+ ?>|.*-->.*\d:\d")


class _Cue(NamedTuple):
    start: float
    end: float
    content: str


def read_subtitles(path: Path, name: str = "subtitles") -> Tier:
    text = re.sub(r"(?m)[ \t]+$", "", read_text(path))
    is_vtt = text.lstrip().startswith("WEBVTT") or path.suffix.lower() == ".vtt"
    timed = [number for number, line in enumerate(text.split("\n"), 1) if _TIMES.match(line)]
    cues = _vtt_cues(path, text) if is_vtt else _srt_cues(path, text)
    if len(cues) < len(timed):  # Both libraries pass over a cue whose times they cannot read.
        raise _bad_times_error(path, text, timed, is_vtt)
    lines = [_lines_of(cue.content) for cue in cues]
    notes = []
    if _are_rolling(lines):
        notes.append("Where each cue repeats the line before it, that line is read once.")
        pairs = itertools.pairwise([[], *lines])
        lines = [after[1:] if after[:1] == before[-1:] else after for before, after in pairs]
    speakers = _speaker_names(lines)
    annotations = []
    for number, cue, cue_lines in zip(itertools.chain(timed, itertools.repeat(0)), cues, lines):
        said, names = _speech_and_speakers(cue_lines, speakers)
        if said != _join_lines(cue_lines):
            notes.append("In subtitles, a dash, a NAME: or a (sound) that opens a line is no text.")
        voices = {html.unescape(voice).strip() for voice in _VOICE.findall(cue.content)} or names
        if said:
            speaker = "+".join(sorted(voices))
            annotations.append(Annotation(*cue[:2], said, speaker, f"{path}, line {number}"))
    return Tier(name, path, annotations, notes=list(dict.fromkeys(notes)))


def _srt_cues(path: Path, text: str) -> list[_Cue]:
    srt = import_extra("srt", "annotations", f"Reading {path}")
    try:
        cues = list(srt.parse(text.strip()))
    except srt.SRTParseError as error:
        number = text.count("\n", 0, len(text) - len(text.lstrip()) + error.expected_start) + 1
        raise InputError(
            f"{path}, line {number}: no cue starts here. Write a number, then times such as "
            "00:00:01,500 --> 00:00:03,000."
        ) from None
    return [_Cue(cue.start.total_seconds(), cue.end.total_seconds(), cue.content) for cue in cues]


def _vtt_cues(path: Path, text: str) -> list[_Cue]:
    webvtt = import_extra("webvtt", "annotations", f"Reading {path}")
    if not text.lstrip().startswith("WEBVTT"):
        raise InputError(f"{path} does not start with WEBVTT. Add that line, or name it .srt.")
    # YouTube leaves a line of only a space before a cue's text.
    text = re.sub(r"(-->.*\n)\n+(?!\n|.*-->|.*\n.*-->|NOTE\b)", r"\1", text.lstrip())
    try:
        cues = webvtt.from_string(text).captions
    except (webvtt.errors.MalformedCaptionError, ValueError):
        return []
    times = ((cue.start_time.in_milliseconds(), cue.end_time.in_milliseconds()) for cue in cues)
    return [_Cue(start / 1e3, end / 1e3, cue.raw_text) for (start, end), cue in zip(times, cues)]


def _bad_times_error(path: Path, text: str, timed: list[int], is_vtt: bool) -> InputError:
    clock = r"(\d+:)?[0-5]\d:[0-5]\d\.\d{3}" if is_vtt else r"\d+:\d+:\d+[,.]\d+"
    lines, valid = text.split("\n"), re.compile(rf"{clock} --> {clock}(?!\S)")
    number = next((number for number in timed if not valid.match(lines[number - 1])), timed[0])
    example = "00:00:01,500 --> 00:00:03,000".replace(",", "." if is_vtt else ",")
    return InputError(f"{path}, line {number}: these times cannot be read. Write {example}.")


def _lines_of(content: str) -> list[str]:
    lines = (html.unescape(_MARKUP.sub("", line)) for line in _LINE_BREAK.split(content))
    return [line for line in (" ".join(line.split()) for line in lines) if line]


def _are_rolling(lines: list[list[str]]) -> bool:
    """Return True if captions scroll, as live and automatic ones do, and so repeat each line."""
    pairs = [(before, after) for before, after in itertools.pairwise(lines) if len(after) > 1]
    return sum(after[:1] == before[-1:] for before, after in pairs) > len(pairs) / 2


def _split_speaker_name(line: str) -> tuple[str, str]:
    """Split a line into a possible speaker's name at its start, or "", and the rest."""
    match = _NAME.match(line := _TURN.sub("", line))
    if not match or len((name := (match[1] or match[2]).strip()).split()) > _MOST_NAME_WORDS:
        return "", line
    is_tag = bool(match[2]) and (name.islower() or name.isupper())  # Such as [music].
    return ("", line) if is_tag or name == "OK" else (name, line[match.end() :])


def _speaker_names(cues: list[list[str]]) -> set[str]:
    """Return the names that label a file's lines. One line, such as `NASA: go`, is not enough.

    A meeting's subtitles open most cues with one of a few names. A film's subtitles name a speaker
    now and then, in capitals, and mark other turns with a dash.
    """
    cues = list(filter(None, cues))
    opening = [name for lines in cues if (name := _split_speaker_name(lines[0])[0])]
    counts = collections.Counter(_split_speaker_name(line)[0] for lines in cues for line in lines)
    del counts[""]
    are_few = len(set(opening)) <= len(opening) / 2
    if len(opening) > max(len(cues) / 2, 1) and (are_few or all(map(_is_capitalised, opening))):
        is_everywhere = len(opening) >= 0.9 * len(cues)
        return {n for n in counts if is_everywhere or counts[n] > 1 or _is_capitalised(n)}
    has_lower_case = any(letter.islower() for lines in cues for letter in "".join(lines))
    capitals = {name for name in counts if name.isupper() and len(name) > 1 and has_lower_case}
    has_turns = any(_TURN.match(line) for lines in cues for line in lines)
    return capitals if has_turns or sum(counts[name] for name in capitals) > 1 else set()


def _is_capitalised(name: str) -> bool:
    return not any(word[0].islower() for word in name.split())


def _speech_and_speakers(lines: list[str], speakers: set[str]) -> tuple[str, set[str]]:
    said, names = [], set()
    for line in lines:
        name, rest = _split_speaker_name(line)
        names |= {name} & speakers
        said.append(_DESCRIPTION.sub("", rest if name in speakers else _TURN.sub("", line)))
    return _join_lines(said), names


def _join_lines(lines: list[str]) -> str:
    text = ""
    for line in filter(None, lines):
        text += line if not text or joins_without_space(text, line) else f" {line}"
    return text
