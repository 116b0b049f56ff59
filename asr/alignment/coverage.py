"""An alignment: which words of a text were found, and what of text and speech is left over."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import ndarray

from asr.alignment.aligner import Found, Place
from asr.alignment.emissions import RecordingEmissions
from asr.alignment.gaps import MOST_REGRET
from asr.alignment.known_text import KnownWord
from asr.support.errors import shortlist
from asr.support.log import clock
from asr.support.runs import runs_of
from asr.text.transcripts import Transcript, Word

# Fewer letters, between words that were not found, may agree with other speech by chance.
_FEWEST_LETTERS = 15
# The most that a character such as a digit takes to say.
_LETTERS_A_CHARACTER = 12
_PAUSE_SECONDS = 1.0  # A longer one is no part of the speech around it.
# A longer pause, or more letters that the text lacks, show that the model has run words together.
_INNER_PAUSE_SECONDS, _MOST_UNWRITTEN = 0.25, 12
_ABBREVIATION = 2  # A word that is said with so many times its letters ends no sentence.


class Stretch(NamedTuple):
    """Words that follow each other in both the text and the speech."""

    words: list[KnownWord]
    places: list[Place]
    continues: list[bool]  # Whether each word is inside the same spoken word as the one before.
    # From each word's start to the next one's. Over the letters, their sum is the nats a token.
    regrets: list[float]
    after: float  # The end of other speech before it, in seconds, or -inf.
    before: float  # The start of other speech after it, or inf.


class Alignment(Transcript):
    """The words that were found.

    `unspoken` has each passage of the text that was not, and `untranscribed` the start and end of
    each passage of speech that the text lacks.
    """

    unspoken: list[str]
    untranscribed: list[tuple[float, float]]
    unspellable: list[str]
    stretches: list[Stretch]
    num_unspoken: int  # Words.

    def __new__(cls, *transcript: Any) -> Self:
        made = super().__new__(cls, *transcript)
        made.unspoken, made.untranscribed, made.unspellable, made.stretches = [], [], [], []
        made.num_unspoken = 0
        return made

    def omissions(self) -> Iterator[str]:
        """A sentence for each kind."""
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


def account_for(reading: RecordingEmissions, words: Sequence[KnownWord], found: Found) -> Alignment:
    places, regrets = list(found.places), found.regrets.copy()
    _drop_chance_matches(words, places, regrets, reading)
    words, places, regrets, continues = fit_to_spoken_words(reading, words, places, regrets)
    is_other = np.isnan(regrets[reading.letter_frames])
    other = reading.times[reading.letter_frames[is_other]]  # Of each letter that no word explains.
    regrets = np.nan_to_num(regrets) * reading.letters_a_token
    stretches = list(_stretches(words, places, continues, other, reading.times, regrets))
    other = _place_unspellable(words, places, other)

    timed = [Word(word.text, *place) for word, place in zip(words, places) if place]
    in_order = itertools.accumulate(timed, lambda before, word: word.after(before))
    spaced = [word.spaced for word, place in zip(words, places) if place]
    alignment = Alignment(in_order, (), spaced)
    alignment.stretches = stretches
    alignment.unspellable = [word.text for word in words if not word.is_spellable]
    for run in _runs([place is None for place in places]):
        if count := sum(words[number].is_spellable for number in run):
            passage = "".join(words[number].original for number in run).strip()
            alignment.unspoken.append(passage or words[run[0]].text)
            alignment.num_unspoken += count
    alignment.untranscribed = _passages(other, [place.start for place in places if place])
    return alignment


def _runs(mask: Sequence[bool]) -> list[range]:
    return [range(start, end) for start, end in runs_of(np.array(mask))]


def _drop_chance_matches(
    words: Sequence[KnownWord],
    places: list[Place | None],
    regrets: ndarray,
    reading: RecordingEmissions,
) -> None:
    is_lost = [word.is_spellable and not place for word, place in zip(words, places)]
    for run in _runs([not lost for lost in is_lost]):
        is_between = run.start > 0 and run.stop < len(words)
        if is_between and sum(len(words[number].text) for number in run) < _FEWEST_LETTERS:
            for number in run:
                if place := places[number]:
                    first, last = reading.times[:, 1].searchsorted([place.start, place.end])
                    places[number], regrets[first : last + 1] = None, np.nan


def _stretches(
    words: Sequence[KnownWord],
    places: list[Place | None],
    continues: list[bool],
    other: ndarray,
    times: ndarray,
    regrets: ndarray,
) -> Iterator[Stretch]:
    totals, centres = np.r_[0, regrets.cumsum(dtype=float)], times.mean(1)
    edges = np.vstack([[-np.inf] * 2, other, [np.inf] * 2])
    found = [(number, place) for number, place in enumerate(places) if place]
    passed = other[:, 0].searchsorted([place.start for _, place in found]).tolist()
    keys = [(number - rank, count) for rank, ((number, _), count) in enumerate(zip(found, passed))]
    first = 0
    for (_, count), group in itertools.groupby(keys):
        last = first + len(list(group))
        own = [place for _, place in found[first:last]]
        bounds = centres.searchsorted([*(place.start for place in own), own[-1].end])
        after = max(edges[count, 1], found[first - 1][1].end if first else -np.inf)
        before = min(edges[count + 1, 0], found[last][1].start if last < len(found) else np.inf)
        numbers = slice(found[first][0], found[last - 1][0] + 1)
        by_word = np.diff(totals[bounds]).tolist()
        yield Stretch(list(words[numbers]), own, continues[numbers], by_word, after, before)
        first = last


def _place_unspellable(
    words: Sequence[KnownWord], places: list[Place | None], other: ndarray
) -> ndarray:
    """Give them the speech between their neighbours, if it could be theirs. Return what is left."""
    is_left, centres = np.ones(len(other), bool), other.mean(1)
    for run in _runs([place is None for place in places]):
        if any(words[number].is_spellable for number in run):
            continue
        before, after = places[run.start - 1 : run.start], places[run.stop : run.stop + 1]
        start = before[0].end if before and before[0] else -np.inf
        end = after[0].start if after and after[0] else np.inf
        first, last = centres.searchsorted([start, end])
        sizes = np.cumsum([0, *(len(words[number].text) for number in run)])
        if 0 < last - first <= _LETTERS_A_CHARACTER * sizes[-1]:
            bounds = np.interp(sizes, [0, sizes[-1]], [other[first, 0], other[last - 1, 1]]).round(
                3
            )
            for number, own in zip(run, itertools.pairwise(bounds.tolist())):
                places[number] = Place(*own, 0.0)
            is_left[first:last] = False
    return other[is_left]


def _passages(letters: ndarray, word_starts: list[float]) -> list[tuple[float, float]]:
    """The letters' times, joined where neither a word nor a long pause comes between."""
    is_break = np.diff(np.searchsorted(word_starts, letters[:, 0])) > 0
    is_break |= letters[1:, 0] - letters[:-1, 1] > _PAUSE_SECONDS
    parts = np.split(letters.round(3), is_break.nonzero()[0] + 1)
    return [(float(part[0, 0]), float(part[-1, 1])) for part in parts if len(part)]


class Fitted(NamedTuple):
    words: list[KnownWord]
    places: list[Place | None]
    regrets: ndarray
    continues: list[bool]  # Whether each word is inside the same spoken word as the one before.


def fit_to_spoken_words(
    reading: RecordingEmissions,
    words: Sequence[KnownWord],
    places: list[Place | None],
    regrets: ndarray,
) -> Fitted:
    """Widen each word that was found in a part of a spoken word to all of it.

    A text may write less than is said, as `Mr.` does, or write one spoken word as two.
    """
    fitted = Fitted(list(words), places.copy(), regrets.copy(), [False] * len(words))
    found = [(number, place) for number, place in enumerate(places) if place]
    starts, ends = np.reshape([place[:2] for _, place in found], (-1, 2)).T
    for frames in _spoken_words(reading):
        unwritten = frames[np.isnan(regrets[frames])]
        agreed = reading.times[frames[regrets[frames] == 0]].mean(1)
        if not len(agreed) or len(unwritten) > _MOST_UNWRITTEN:
            continue
        inside = found[ends.searchsorted(agreed[0]) : starts.searchsorted(agreed[-1])]
        if not inside:
            continue
        (first, _), (last, _) = inside[0], inside[-1]
        span = slice(frames[0], frames[-1] + 1)
        if len(inside) <= last - first:  # A word between them was not found, so none of them is.
            fitted.places[first : last + 1] = [None] * (last + 1 - first)
            fitted.regrets[span] = np.nan
            continue
        _widen(fitted.places, first, reading.times[frames[0], 0])
        _widen(fitted.places, last, reading.times[frames[-1], 1])
        fitted.continues[first + 1 : last + 1] = [True] * (last - first)
        fitted.regrets[span] = np.nan_to_num(regrets[span])
        fitted.regrets[unwritten] = MOST_REGRET
        written = sum(len(word.text) for word in words[first : last + 1])
        if len(frames) >= _ABBREVIATION * written:
            fitted.words[last] = words[last]._replace(ends_sentence=False)
    return fitted


def _spoken_words(reading: RecordingEmissions) -> Iterator[ndarray]:
    """The frames of each one's letters."""
    starts, ends = reading.times[reading.letter_frames].T
    is_break = (np.diff(reading.letter_words) > 0) | (
        starts[1:] - ends[:-1] >= _INNER_PAUSE_SECONDS
    )
    return iter(np.split(reading.letter_frames, np.flatnonzero(is_break) + 1))


def _widen(places: list[Place | None], number: int, seconds: float) -> None:
    if place := places[number]:
        seconds = round(float(seconds), 3)
        places[number] = place._replace(
            start=min(place.start, seconds), end=max(place.end, seconds)
        )
