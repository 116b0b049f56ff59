"""Fit the words of an aligned text to the words that the model hears, so that none is cut apart.

A text may write less than is said, as `Mr.` does, or write one spoken word as two.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.gaps import MOST_REGRET
from asr.inference.alignment.aligner import Place
from asr.inference.alignment.reading import Reading
from asr.text.known import KnownWord

# A longer pause, or more letters that the text lacks, show that the model has run words together.
_PAUSE_SECONDS, _MOST_UNWRITTEN = 0.25, 12
_ABBREVIATION = 2  # A word that is said with so many times its letters ends no sentence.


class Fitted(NamedTuple):
    words: list[KnownWord]
    places: list[Place | None]
    regrets: ndarray
    continues: list[bool]  # Whether each word is inside the same spoken word as the one before.


def fit_to_spoken_words(
    reading: Reading, words: Sequence[KnownWord], places: list[Place | None], regrets: ndarray
) -> Fitted:
    """Widen each word that was found in a part of a spoken word to all of it."""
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


def _spoken_words(reading: Reading) -> Iterator[ndarray]:
    """The frames of each one's letters."""
    starts, ends = reading.times[reading.letter_frames].T
    is_break = (np.diff(reading.letter_words) > 0) | (starts[1:] - ends[:-1] >= _PAUSE_SECONDS)
    return iter(np.split(reading.letter_frames, np.flatnonzero(is_break) + 1))


def _widen(places: list[Place | None], number: int, seconds: float) -> None:
    if place := places[number]:
        seconds = round(float(seconds), 3)
        places[number] = place._replace(
            start=min(place.start, seconds), end=max(place.end, seconds)
        )
