"""Choose where one window hands over to the next: in a pause that the model is sure of in both."""

from collections.abc import Iterable

import numpy as np
from numpy import ndarray

from asr.inference.passage import Passage, WordFinder
from asr.support.runs import runs_of

_LEAST_PAUSE = 0.01  # Two words that touch still have a boundary between them.


def join_frame(
    earlier: list[Passage], later: list[Passage], overlap: range, find_words: WordFinder
) -> int:
    """The first frame that is taken from the later window.

    A long pause is better than a short one. The middle of the overlap is better than its ends,
    where one window lacks context and may have cut a word.
    """
    weights = np.sin(np.pi * (np.arange(len(overlap)) + 0.5) / max(len(overlap), 1))
    for passages in (earlier, later):
        weights *= _pause_probabilities(passages, overlap, find_words)
    if not (pauses := runs_of(weights > 0)):
        return overlap.start + len(overlap) // 2
    first, last = max(pauses, key=lambda pause: weights[pause[0] : pause[1]].sum())
    return overlap.start + round(np.average(np.arange(first, last), weights=weights[first:last]))


def _pause_probabilities(
    passages: Iterable[Passage], overlap: range, find_words: WordFinder
) -> ndarray:
    """For a cut just before each frame. It is 0 inside a word, and 1 where no passage is."""
    probabilities = np.ones(len(overlap))
    for passage in passages:
        if not len(part := passage.between(overlap.start, overlap.stop)):
            continue
        inside = probabilities[part.first_frame - overlap.start :][: len(part)]
        inside[:] = np.exp(np.nan_to_num(part.log_probabilities)).clip(min=_LEAST_PAUSE)
        for first, last in find_words(part)[0].tolist():
            inside[first], inside[first + 1 : last] = _LEAST_PAUSE, 0
    return probabilities
