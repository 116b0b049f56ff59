"""Turn a path into words, with their frames and confidences."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.confidence import Evidence
from asr.decoding.decoder import Labels
from asr.support.runs import run_starts
from asr.text import WORDSEP
from asr.text.scripts import units_of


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


def words_on(path: ndarray, log_probabilities: ndarray, labels: Labels) -> list[FramedWord]:
    """The words of a path, given the log probability of its class at each frame.

    In a script without spaces, each character with its marks is a word.
    """
    units = list(_units(letters_on(path, log_probabilities, labels, path)))
    on_path = log_probabilities.tolist()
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


def _units(letters: Iterator[Letter]) -> Iterator[tuple[list[Letter], bool, bool]]:
    """Each unit's letters, and whether it is the first and the last of its word."""
    for is_separator, group in itertools.groupby(letters, lambda letter: letter.text == WORDSEP):
        word, done = [] if is_separator else list(group), 0
        for unit in units_of("".join(letter.text for letter in word)):
            yield word[done : done + len(unit)], not done, done + len(unit) == len(word)
            done += len(unit)


def letters_on(
    path: ndarray, log_probabilities: ndarray, labels: Labels, runs: ndarray
) -> Iterator[Letter]:
    """A new token begins where `runs` changes."""
    starts = run_starts(runs)
    bests = np.maximum.reduceat(log_probabilities, starts)
    tokens = np.column_stack([path[starts], starts, np.r_[starts, len(path)][1:]])
    is_written = tokens[:, 0] != labels.silent
    repeatable = ""
    for (label, first, last), best in zip(tokens[is_written].tolist(), bests[is_written].tolist()):
        written, repeatable = labels.write(label, repeatable)
        for number, letter in enumerate(written):
            start = first + (last - first) * number / len(written)
            end = first + (last - first) * (number + 1) / len(written)
            yield Letter(letter, start, end, best, (first, last))
