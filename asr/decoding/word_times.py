"""Turn a path into words, with their frames and confidences."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numpy import ndarray

from asr.decoding.decoder import Labels
from asr.text import WORDSEP


class FramedWord(NamedTuple):
    text: str
    start: float  # In frames. The characters of one token share its frames evenly.
    end: float
    confidence: float  # That of the least certain token, since one wrong token makes it wrong.
    spaced: bool  # Whether a space comes before it.


class _Letter(NamedTuple):
    text: str
    start: float
    end: float
    log_probability: float  # Of its token's best frame.
    token_frames: tuple[int, int]


def words_on(
    path: Sequence[int],
    log_probabilities: ndarray,
    labels: Labels,
    runs: Sequence[int] | None = None,
    split: Callable[[str], list[str]] = str.split,
) -> list[FramedWord]:
    """`runs` changes where a new token begins; by default that is where the class does.

    `split` cuts what stands between two separators into the units that get times.
    """
    words: list[FramedWord] = []
    letters = _letters_on(path, log_probabilities, labels, runs or path)
    for is_separator, group in itertools.groupby(letters, lambda letter: letter.text == WORDSEP):
        if is_separator:
            continue
        word, done = list(group), 0
        for unit in split("".join(letter.text for letter in word)):
            own = word[done : done + len(unit)]
            start = own[0].start if done else own[0].token_frames[0]
            end = own[-1].end if done + len(unit) < len(word) else own[-1].token_frames[1]
            confidence = math.exp(min(letter.log_probability for letter in own))
            words.append(FramedWord(unit, start, end, confidence, spaced=not done))
            done += len(unit)
    return words


def _letters_on(
    path: Sequence[int], log_probabilities: ndarray, labels: Labels, runs: Sequence[int]
) -> Iterator[_Letter]:
    repeatable = ""
    for _, run in itertools.groupby(range(len(path)), runs.__getitem__):
        frames = list(run)
        first, label = frames[0], path[frames[0]]
        written, repeatable = labels.write(label, repeatable)
        if not written:
            continue
        best = log_probabilities[frames, label].max()
        for place, letter in enumerate(written):
            start = first + len(frames) * place / len(written)
            end = first + len(frames) * (place + 1) / len(written)
            yield _Letter(letter, start, end, best, (first, frames[-1] + 1))
