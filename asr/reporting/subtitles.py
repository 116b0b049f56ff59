"""Divide a transcript into cues that people can read, and write them as SubRip or WebVTT.

Every sentence ends a cue, unless that cue would only flash by. Within a sentence, the breaks of
least cost are chosen: at clauses and pauses first, and so that the cues are of like lengths.
"""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from asr.support.defaults import SubtitleStyle
from asr.support.log import clock
from asr.text.scripts import TAG, has_word_spaces
from asr.text.sentences import CLAUSE_MARK, sentence_ends
from asr.text.transcripts import Transcript, join_words

_LONGEST_PAUSE_SECONDS = (
    1.5  # No cue spans a longer pause, since it would give away its last words.
)
_FLASH_SECONDS = 0.35  # A sentence that could not be shown for this long joins its neighbour.
_COLUMNS_A_SECOND = 17  # A cue stays until it can be read at this speed, if the next one allows.
# The costs of a break after a clause's mark, after any other word, and inside a word.
_AT_CLAUSE, _AT_WORD, _INSIDE_WORD = 0.2, 1.5, 10.0
_PAUSE_WORTH = 2.5  # What a second of pause takes off the cost of a break.
_JOINED_SENTENCES, _FLASH = 20.0, 30.0
# SubRip has no escapes. Players take <...> and {...} for styles, and \N for a new line.
_SRT_LOOKALIKES = str.maketrans("<>{}\\", "‹›()⧵")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]
    words: slice  # Its part of the transcript's words.


def as_srt(cues: Sequence[Cue]) -> str:
    return "".join(
        f"{number}\n{_time_span(cue, ',')}\n{_without_srt_markup(cue.lines)}\n\n"
        for number, cue in enumerate(cues, 1)
    )


def as_vtt(cues: Sequence[Cue]) -> str:
    texts = (html.escape("\n".join(cue.lines), quote=False) for cue in cues)
    return "WEBVTT\n\n" + "".join(
        f"{_time_span(cue, '.')}\n{text}\n\n" for cue, text in zip(cues, texts)
    )


def cues_of(transcript: Transcript, style: SubtitleStyle) -> list[Cue]:
    """Return cues that hold every word in order, never overlap, and end within the recording."""
    return list(_Layout(transcript, style).cues()) if transcript.words else []


class _Layout:
    def __init__(self, transcript: Transcript, style: SubtitleStyle) -> None:
        self._words = words = transcript.words
        self._spaced, self._style = transcript.spaced, style
        self._ends_sentence = transcript.sentence_ends or sentence_ends(words)
        # A cue that stops before word n must be gone by `_limits[n]`.
        self._limits = [*(word.start for word in words), max(transcript.seconds, words[-1].end)]
        self._pauses = [after.start - word.end for word, after in itertools.pairwise(words)]
        widths = (cell_len(word.word) + spaced for word, spaced in zip(words, self._spaced))
        self._columns = [0, *itertools.accumulate(widths)]
        marks_words = has_word_spaces(transcript)
        breaks = (self._cost_of_break_after(n, marks_words) for n in range(len(words) - 1))
        self._break_costs = [0.0, *breaks, 0.0]  # Those of a break before word n.

    def cues(self) -> Iterator[Cue]:
        for first, stop in itertools.pairwise(self._cue_breaks()):
            spans = itertools.starmap(slice, itertools.pairwise(self._line_breaks(first, stop)))
            lines = [join_words(self._words[span], self._spaced[span]) for span in spans]
            start, style = self._words[first].start, self._style
            reading = max(self._width(first, stop) / _COLUMNS_A_SECOND, style.min_cue_seconds)
            wanted = min(start + min(reading, style.max_cue_seconds), self._limits[stop])
            end = max(self._words[stop - 1].end, round(wanted, 3))
            yield Cue(start, end, lines, slice(first, stop))

    def _cue_breaks(self) -> list[int]:
        words, style = self._words, self._style
        costs, firsts = (
            [0.0],
            [0],
        )  # For the first n words: the least cost, and the last cue's start.
        for stop in range(1, len(words) + 1):
            options, inner_cost, num_lines, line_stop = [], 0.0, 1, stop
            for first in range(stop - 1, -1, -1):
                if first + 1 < stop:  # A word alone is a cue, however long it is.
                    if self._width(first, line_stop) > style.line_length:
                        num_lines, line_stop = num_lines + 1, first + 1
                    seconds = words[stop - 1].end - words[first].start
                    is_too_long = num_lines > style.lines or seconds > style.max_cue_seconds
                    if is_too_long or self._pauses[first] > _LONGEST_PAUSE_SECONDS:
                        break
                    inner_cost += _JOINED_SENTENCES * self._ends_sentence[first]
                options.append((costs[first] + inner_cost + self._cost_of_cue(first, stop), first))
            cost, first = min(options)
            costs.append(cost + self._break_costs[stop])
            firsts.append(first)
        breaks = [len(words)]
        while breaks[-1]:
            breaks.append(firsts[breaks[-1]])
        return breaks[::-1]

    def _cost_of_cue(self, first: int, stop: int) -> float:
        style, room = self._style, self._limits[stop] - self._limits[first]
        emptiness = max(1 - self._width(first, stop) / (style.lines * style.line_length), 0)
        is_flash = room < min(_FLASH_SECONDS, style.min_cue_seconds)
        return emptiness**2 + 4 * max(style.min_cue_seconds - room, 0) ** 2 + _FLASH * is_flash

    def _line_breaks(self, first: int, stop: int) -> list[int]:
        """Break a cue into the fewest lines, which are of like lengths and end at good places."""
        most = self._style.line_length
        best = {first: (0, 0.0, [first])}  # By a line's end: the lines, their cost, their breaks.
        for end in range(first + 1, stop + 1):
            fitting = (n for n in best if n == end - 1 or self._width(n, end) <= most)
            count, cost, breaks = min(
                (best[n][0], best[n][1] + 4 * (self._width(n, end) / most) ** 2, best[n][2])
                for n in fitting
            )
            best[end] = count + 1, cost + self._break_costs[end], [*breaks, end]
        return best[stop][2]

    def _cost_of_break_after(self, number: int, marks_words: bool) -> float:
        if self._ends_sentence[number]:
            return 0.0
        if marks_words and not self._spaced[number + 1]:
            return _INSIDE_WORD
        word = self._words[number].word
        cost = _AT_CLAUSE if CLAUSE_MARK.search(word) else _AT_WORD
        # So short a word is mostly an article or a preposition, which belongs to the next one.
        leans_forward = self._spaced[number + 1] and word.isalpha() and cell_len(word) <= 2
        pause = min(self._pauses[number], 1.0)
        return cost + 0.5 * (leans_forward or word.endswith(".")) - _PAUSE_WORTH * pause

    def _width(self, first: int, stop: int) -> int:
        """Count the columns of these words. A Chinese or Japanese character takes two."""
        return self._columns[stop] - self._columns[first] - self._spaced[first]


def _without_srt_markup(lines: list[str]) -> str:
    """Put tags such as <unk> in square brackets, and replace other marks that players hide."""
    text = TAG.sub(lambda tag: f"[{tag[0][1:-1]}]", "\n".join(lines))
    return text.translate(_SRT_LOOKALIKES)


def _time_span(cue: Cue, mark: str) -> str:
    times = (divmod(round(seconds * 1000), 1000) for seconds in (cue.start, cue.end))
    return " --> ".join(f"{clock(whole):0>8}{mark}{thousandths:03}" for whole, thousandths in times)
