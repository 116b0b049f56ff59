"""Choose the utterances to validate on. The seed has no say, so that all runs compare.

Each function gives a mask, and says whether it parted the corpus by speaker or by utterance.
"""

import numpy as np
from numpy import ndarray

from asr.data.corpus import Corpus
from asr.errors import InputError

_MAX_SECONDS = 10 * 3600


def share(corpus: Corpus, wanted_share: float) -> tuple[ndarray, str]:
    group, seconds, order, unit = _shuffled_groups(corpus)
    if len(order) < 2:
        return np.zeros(len(corpus), bool), "utterance"
    wanted = min(wanted_share * seconds.sum(), _MAX_SECONDS)
    chosen = order[: abs(seconds[order].cumsum() - wanted)[:-1].argmin() + 1]
    return np.isin(group, chosen), unit


def fold(corpus: Corpus, number: int, count: int) -> tuple[ndarray, str]:
    """Groups are dealt from the longest down, each to the fold with the least audio."""
    group, seconds, order, unit = _shuffled_groups(corpus)
    if len(order) < count:
        raise InputError(f"data.folds is {count}, and there are {len(order)} {unit}s. Lower it.")
    totals, folds = np.zeros(count), np.zeros(len(seconds), int)
    for each in order[(-seconds[order]).argsort(kind="stable")]:
        folds[each] = totals.argmin()
        totals[folds[each]] += seconds[each]
    return folds[group] == number, unit


def _shuffled_groups(corpus: Corpus) -> tuple[ndarray, ndarray, ndarray, str]:
    """Each utterance's group, each group's seconds, and the groups with audio in random order."""
    speakers = corpus.speakers
    by_speaker = bool(speakers.all()) and len(np.unique(speakers)) >= 2
    _, group = np.unique(speakers if by_speaker else corpus.positions, return_inverse=True)
    seconds = np.bincount(group, np.nan_to_num(corpus.seconds))
    order = np.random.RandomState(0).permutation(len(seconds))  # Its stream is frozen for good.
    return group, seconds, order[seconds[order] > 0], "speaker" if by_speaker else "utterance"
