"""Turn a path into words, with their frames and confidences."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from numpy import ndarray

from asr.decoding.beam import Labels
from asr.text import WORDSEP


@dataclass
class FramedWord:
    text: str
    first: int
    last: int
    log_probabilities: list[float] = field(default_factory=list)  # Of each token's best frame.

    @property
    def confidence(self) -> float:
        """That of the least certain token, since one wrong token makes the word wrong."""
        return math.exp(min(self.log_probabilities))


def words_on(
    path: Sequence[int],
    log_probabilities: ndarray,
    labels: Labels,
    runs: Sequence[int] | None = None,
) -> list[FramedWord]:
    """`runs` changes where a new token begins; by default that is where the class does."""
    words: list[FramedWord] = []
    repeatable, is_open = "", False
    for _, run in itertools.groupby(range(len(path)), (runs or path).__getitem__):
        frames = list(run)
        written, repeatable = labels.write(path[frames[0]], repeatable)
        for number, letters in enumerate(written.split(WORDSEP)):
            is_open &= not number
            if letters and not is_open:
                words.append(FramedWord("", frames[0], frames[-1]))
                is_open = True
            if letters:
                words[-1].text += letters
                words[-1].last = frames[-1]
                words[-1].log_probabilities.append(log_probabilities[frames, path[frames[0]]].max())
    return words
