"""A transcript in each of the formats that other programs read."""

import html
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.cells import cell_len

from asr.support.files import as_json
from asr.text.transcripts import Transcript, Word, join_words

# A Chinese or Japanese character is two columns wide.
_CUE_COLUMNS, _CUE_SECONDS, _CUE_GAP_SECONDS = 42, 7.0, 0.8


class TranscribedFile(NamedTuple):
    path: str
    transcript: Transcript
    seconds: float = 0.0  # The recording's length, which only TextGrid needs.
    name: str = ""  # What a CTM calls it.


def as_text(result: TranscribedFile) -> str:
    return f"{result.path}\t{result.transcript}\n"


def as_json_line(result: TranscribedFile) -> str:
    path, transcript = result.path, result.transcript
    row = {"path": path, "text": transcript, "words": [word._asdict() for word in transcript.words]}
    if len(transcript.nbest) > 1:
        row["nbest"] = [{"text": text, "score": score} for text, score in transcript.nbest]
    return as_json(row)


def as_srt(result: TranscribedFile) -> str:
    return "".join(
        f"{number}\n{_span(cue.words, ',')}\n{cue}\n\n"
        for number, cue in enumerate(_cues(result.transcript), 1)
    )


def as_vtt(result: TranscribedFile) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_span(cue.words, '.')}\n{html.escape(cue, quote=False)}\n\n"
        for cue in _cues(result.transcript)
    )


def as_ctm(result: TranscribedFile) -> str:
    return "".join(
        f"{result.name} 1 {start:.3f} {end - start:.3f} {word} {confidence:.4f}\n"
        for word, start, end, confidence in result.transcript.words
    )


def as_textgrid(result: TranscribedFile) -> str:
    """Praat's long form. Its intervals must cover the recording, so pauses get empty ones."""
    intervals, reached = [], 0.0
    for word, start, end, _ in result.transcript.words:
        intervals += [(reached, start, ""), (start, end, word)]
        reached = end
    total = max(result.seconds, reached)
    intervals.append((reached, total, ""))
    intervals = [(start, end, word) for start, end, word in intervals if word or start < end]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', ""]
    lines += ["xmin = 0", f"xmax = {total}", "tiers? <exists>", "size = 1", "item []:"]
    tier = ['class = "IntervalTier"', 'name = "words"', "xmin = 0", f"xmax = {total}"]
    tier.append(f"intervals: size = {len(intervals)}")
    for number, (start, end, word) in enumerate(intervals, 1):
        quoted = word.replace('"', '""')
        tier.append(f"intervals [{number}]:")
        tier += [f"    xmin = {start}", f"    xmax = {end}", f'    text = "{quoted}"']
    return "\n".join([*lines, "    item [1]:", *(f"        {line}" for line in tier), ""])


class Format(NamedTuple):
    render: Callable[[TranscribedFile], str]
    suffix: str
    joins: bool  # Whether several recordings can share one file.


FORMATS = {
    "text": Format(as_text, ".tsv", True),
    "json": Format(as_json_line, ".json", True),
    "srt": Format(as_srt, ".srt", False),
    "vtt": Format(as_vtt, ".vtt", False),
    "ctm": Format(as_ctm, ".ctm", True),
    "textgrid": Format(as_textgrid, ".TextGrid", False),
}


def _cues(transcript: Transcript) -> Iterator[Transcript]:
    words, spaced, first = transcript.words, transcript.spaced, 0
    for place, word in enumerate(words):
        if place > first and (
            cell_len(join_words(words[first : place + 1], spaced[first : place + 1])) > _CUE_COLUMNS
            or word.end - words[first].start > _CUE_SECONDS
            or word.start - words[place - 1].end > _CUE_GAP_SECONDS
        ):
            yield Transcript(words[first:place], spaced=spaced[first:place])
            first = place
    if words:
        yield Transcript(words[first:], spaced=spaced[first:])


def _span(cue: list[Word], mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    return f"{clock(cue[0].start)} --> {clock(cue[-1].end)}"
