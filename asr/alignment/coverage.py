"""Build an alignment: the words that were found, and the text and speech that are left over."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.alignment.aligner import Match, Timing
from asr.alignment.emissions import RecordingEmissions
from asr.alignment.gaps import MOST_REGRET
from asr.alignment.known_text import KnownWord
from asr.support.errors import shortlist
from asr.support.log import clock
from asr.support.runs import runs_of
from asr.text.transcripts import Transcript, Word

# Fewer letters, between words that were not found, may agree with other speech by chance.
_FEWEST_LETTERS = 15
# A character such as a digit takes at most this many letters to say.
_LETTERS_PER_CHARACTER = 12
_PAUSE_SECONDS = 1.0  # A longer pause splits untranscribed speech into two passages.
# A longer pause, or more letters that the text lacks, show that the model has run words together.
_INNER_PAUSE_SECONDS, _MOST_UNWRITTEN = 0.25, 12
_ABBREVIATION = 2  # A word that is said with so many times its letters ends no sentence.


class Stretch(NamedTuple):
    """A stretch holds words that follow each other in both the text and the speech."""

    words: list[KnownWord]
    timings: list[Timing]
    continues: list[bool]  # True for a word inside the same spoken word as the one before.
    # From each word's start to the next one's. Their sum, divided by the letters, is nats a token.
    regrets: list[float]
    previous_end: float  # The end of other speech before it, in seconds, or -inf.
    next_start: float  # The start of other speech after it, or inf.


class Alignment(Transcript):
    """An alignment is a transcript of those words of a known text that were found.

    `unspoken` has each passage of the text that was not, and `untranscribed` the start and end of
    each passage of speech that the text lacks.
    """

    unspoken: list[str]
    untranscribed: list[tuple[float, float]]
    unspellable: list[str]
    stretches: list[Stretch]
    num_unspoken: int  # The number of words in `unspoken`.

    def omissions(self) -> Iterator[str]:
        """Yield a sentence for each kind of omission that the alignment has."""
        if spans := self.untranscribed:
            seconds = sum(end - start for start, end in spans)
            where = shortlist(f"{clock(start)}-{clock(end)}" for start, end in spans)
            yield f"The text does not cover {seconds:,.1f} s of speech, at {where}."
        if self.unspoken:
            shown = (repr(text if len(text) <= 40 else f"{text[:37]}...") for text in self.unspoken)
            yield f"{self.num_unspoken:,} words of the text were not found: {shortlist(shown, 3)}."
        if words := self.unspellable:
            distinct = shortlist(map(repr, dict.fromkeys(words)))
            yield f"The run cannot spell {len(words):,} words: {distinct}."


def build_alignment(
    emissions: RecordingEmissions, words: Sequence[KnownWord], match: Match, seconds: float
) -> Alignment:
    coverage = _Coverage(emissions, words, match)
    coverage.drop_chance_matches()
    coverage.fit_to_spoken_words()
    # These are the times [letters, 2] of the decoded letters that no word explains.
    letter_frames = emissions.letter_frames
    extra = emissions.times[letter_frames[np.isnan(coverage.regrets[letter_frames])]]
    stretches = list(coverage.stretches(extra))
    extra = coverage.time_unspellable(extra)

    timed = [(word, timing) for word, timing in zip(words, coverage.timings) if timing]
    in_order = itertools.accumulate(
        (Word(word.text, *timing) for word, timing in timed), lambda last, word: word.after(last)
    )
    alignment = Alignment(in_order, (), [word.spaced for word, _ in timed])
    alignment.stretches, alignment.unspoken, alignment.num_unspoken = stretches, [], 0
    alignment.sentence_ends, alignment.seconds = coverage.sentence_ends(), seconds
    alignment.unspellable = [word.text for word in words if not word.is_spellable]
    for first, last in runs_of(np.array([timing is None for timing in coverage.timings])):
        if count := sum(word.is_spellable for word in words[first:last]):
            passage = "".join(word.original for word in words[first:last]).strip()
            alignment.unspoken.append(passage or words[first].text)
            alignment.num_unspoken += count
    alignment.untranscribed = _passages(extra, [timing.start for _, timing in timed])
    return alignment


class _Coverage:
    """Corrects a copy of a match in place, one step at a time."""

    def __init__(
        self, emissions: RecordingEmissions, words: Sequence[KnownWord], match: Match
    ) -> None:
        self._emissions, self._words = emissions, list(words)
        self.timings, self.regrets = match.timings.copy(), match.regrets.copy()
        self._continues = [False] * len(words)  # As in `Stretch`.

    def drop_chance_matches(self) -> None:
        words, timings, frame_ends = self._words, self.timings, self._emissions.times[:, 1]
        is_kept = [bool(timing) or not word.is_spellable for word, timing in zip(words, timings)]
        for first, last in runs_of(np.array(is_kept)):
            is_between = first > 0 and last < len(words)
            if is_between and sum(len(word.text) for word in words[first:last]) < _FEWEST_LETTERS:
                for timing in filter(None, timings[first:last]):
                    start, end = frame_ends.searchsorted([timing.start, timing.end])
                    self.regrets[start : end + 1] = np.nan
                timings[first:last] = [None] * (last - first)

    def fit_to_spoken_words(self) -> None:
        """Widen each word that was found in a part of a spoken word to all of it.

        A text may write less than is said, as `Mr.` does, or write one spoken word as two.
        """
        words, regrets, times = self._words, self.regrets, self._emissions.times
        numbers = [number for number, timing in enumerate(self.timings) if timing]
        starts, ends = np.reshape([timing[:2] for timing in self.timings if timing], (-1, 2)).T
        for frames in _spoken_words(self._emissions):
            unwritten = frames[np.isnan(regrets[frames])]
            agreed = times[frames[regrets[frames] == 0]].mean(1)
            if not len(agreed) or len(unwritten) > _MOST_UNWRITTEN:
                continue
            inside = numbers[ends.searchsorted(agreed[0]) : starts.searchsorted(agreed[-1])]
            if not inside:
                continue
            first, last, span = inside[0], inside[-1], slice(frames[0], frames[-1] + 1)
            if len(inside) <= last - first:  # A word between them was not found, so drop them all.
                self.timings[first : last + 1] = [None] * (last + 1 - first)
                regrets[span] = np.nan
                continue
            self._widen(first, times[frames[0], 0])
            self._widen(last, times[frames[-1], 1])
            self._continues[first + 1 : last + 1] = [True] * (last - first)
            regrets[span] = np.nan_to_num(regrets[span])
            regrets[unwritten] = MOST_REGRET
            written = sum(len(word.text) for word in words[first : last + 1])
            if len(frames) >= _ABBREVIATION * written:
                words[last] = words[last]._replace(ends_sentence=False)

    def sentence_ends(self) -> list[bool]:
        """Flag each word that was found and ends a sentence."""
        return [word.ends_sentence for word, timing in zip(self._words, self.timings) if timing]

    def _widen(self, number: int, seconds: float) -> None:
        if timing := self.timings[number]:
            seconds = round(float(seconds), 3)
            start, end = min(timing.start, seconds), max(timing.end, seconds)
            self.timings[number] = timing._replace(start=start, end=end)

    def stretches(self, extra: ndarray) -> Iterator[Stretch]:
        """Group the words that have neither a missing word nor an `extra` letter between them."""
        regrets = np.nan_to_num(self.regrets) * self._emissions.letters_per_token
        totals, centres = np.r_[0, regrets.cumsum(dtype=float)], self._emissions.times.mean(1)
        edges = np.vstack([[-np.inf] * 2, extra, [np.inf] * 2])
        numbers = [number for number, timing in enumerate(self.timings) if timing]
        timed = [timing for timing in self.timings if timing]
        passed = extra[:, 0].searchsorted([timing.start for timing in timed]).tolist()
        first = 0
        for (_, count), group in itertools.groupby(zip(numbers - np.arange(len(timed)), passed)):
            last = first + len(list(group))
            timings, span = timed[first:last], slice(numbers[first], numbers[last - 1] + 1)
            bounds = centres.searchsorted([*(timing.start for timing in timings), timings[-1].end])
            after = max(edges[count, 1], timed[first - 1].end if first else -np.inf)
            before = min(edges[count + 1, 0], timed[last].start if last < len(timed) else np.inf)
            by_word = np.diff(totals[bounds]).tolist()
            yield Stretch(self._words[span], timings, self._continues[span], by_word, after, before)
            first = last

    def time_unspellable(self, extra: ndarray) -> ndarray:
        """Give unspellable words the `extra` letters that could be theirs, and return the rest."""
        timings, is_left, centres = self.timings, np.ones(len(extra), bool), extra.mean(1)
        for low, high in runs_of(np.array([timing is None for timing in timings])):
            if any(word.is_spellable for word in self._words[low:high]):
                continue
            before, after = timings[low - 1 : low], timings[high : high + 1]
            start = before[0].end if before and before[0] else -np.inf
            end = after[0].start if after and after[0] else np.inf
            first, last = centres.searchsorted([start, end])
            sizes = np.cumsum([0, *(len(word.text) for word in self._words[low:high])])
            if 0 < last - first <= _LETTERS_PER_CHARACTER * sizes[-1]:
                bounds = np.interp(sizes, [0, sizes[-1]], [extra[first, 0], extra[last - 1, 1]])
                spans = itertools.pairwise(bounds.round(3).tolist())
                timings[low:high] = [Timing(*span, 0.0) for span in spans]
                is_left[first:last] = False
        return extra[is_left]


def _spoken_words(emissions: RecordingEmissions) -> list[ndarray]:
    """Return the frames of the letters of each word that the model decoded."""
    starts, ends = emissions.times[emissions.letter_frames].T
    is_break = np.diff(emissions.letter_words) > 0
    is_break |= starts[1:] - ends[:-1] >= _INNER_PAUSE_SECONDS
    return np.split(emissions.letter_frames, np.flatnonzero(is_break) + 1)


def _passages(letters: ndarray, word_starts: list[float]) -> list[tuple[float, float]]:
    """Join the letters' times wherever neither a word nor a long pause comes between."""
    is_break = np.diff(np.searchsorted(word_starts, letters[:, 0])) > 0
    is_break |= letters[1:, 0] - letters[:-1, 1] > _PAUSE_SECONDS
    parts = np.split(letters.round(3), is_break.nonzero()[0] + 1)
    return [(float(part[0, 0]), float(part[-1, 1])) for part in parts if len(part)]
