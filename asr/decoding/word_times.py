"""Turn a path into words, with their frames and confidences."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.confidence import Evidence
from asr.decoding.decoder import Labels
from asr.text import WORDSEP


class FramedWord(NamedTuple):
    text: str
    start: float  # In frames. The characters of one token share its frames evenly.
    end: float
    evidence: Evidence
    spaced: bool  # Whether a space comes before it.


class Letter(NamedTuple):
    text: str
    start: float
    end: float
    log_probability: float  # Of its token's best frame.
    token_frames: tuple[int, int]


def words_on(
    path: Sequence[int],
    log_probabilities: ndarray,
    labels: Labels,
    split: Callable[[str], list[str]] = str.split,
) -> list[FramedWord]:
    """`split` cuts what stands between two separators into the units that get times."""
    letters = letters_on(path, log_probabilities, labels, path)
    units = list(_units(letters, split))
    on_path = log_probabilities[np.arange(len(path)), np.array(path, int)].tolist()
    ends = [0, *(own[-1].token_frames[1] for own, _, _ in units)]
    starts = [*(own[0].token_frames[0] for own, _, _ in units), len(path)]
    words = []
    for place, (own, is_first, is_last) in enumerate(units):
        first, last = starts[place], ends[place + 1]
        tokens = [letter.log_probability for letter in own]
        around = on_path[min(ends[place], first) : max(starts[place + 1], last)]
        evidence = Evidence(
            min(tokens), sum(tokens) / len(own), min(around), len(own), last - first
        )
        start, end = first if is_first else own[0].start, last if is_last else own[-1].end
        text = "".join(letter.text for letter in own)
        words.append(FramedWord(text, start, end, evidence, spaced=is_first))
    return words


def _units(
    letters: Iterator[Letter], split: Callable[[str], list[str]]
) -> Iterator[tuple[list[Letter], bool, bool]]:
    """Each unit's letters, and whether it is the first and the last of its word."""
    for is_separator, group in itertools.groupby(letters, lambda letter: letter.text == WORDSEP):
        word, done = [] if is_separator else list(group), 0
        for unit in split("".join(letter.text for letter in word)):
            yield word[done : done + len(unit)], not done, done + len(unit) == len(word)
            done += len(unit)


def letters_on(
    path: Sequence[int], log_probabilities: ndarray, labels: Labels, runs: Sequence[int]
) -> Iterator[Letter]:
    """A new token begins where `runs` changes."""
    repeatable = ""
    for _, run in itertools.groupby(range(len(path)), runs.__getitem__):
        frames = list(run)
        first, label = frames[0], path[frames[0]]
        written, repeatable = labels.write(label, repeatable)
        if not written:
            continue
        best = float(log_probabilities[frames, label].max())
        for place, letter in enumerate(written):
            start = first + len(frames) * place / len(written)
            end = first + len(frames) * (place + 1) / len(written)
            yield Letter(letter, start, end, best, (first, frames[-1] + 1))
