"""Choose the utterances to validate on. The seed is ignored, so that all runs compare.

A corpus is divided into groups: its speakers where all are known, else its utterances. A run keeps
the groups that it first held out, and chooses none that its starting weights have trained on.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.data.corpus import identity
from asr.data.corpus.corpus import Corpus
from asr.data.hashing import scramble
from asr.support.errors import InputError

_MAX_SECONDS = 10 * 3600
# A floor that rose with the corpus would move utterances from training into validation.
_FEWEST_UTTERANCES = 2


@dataclass(frozen=True)
class Holdout:
    """The groups that a run holds out. `unit` is None if it has a validation split instead."""

    unit: str | None = None  # "speaker" or "utterance".
    hashes: tuple[int, ...] = ()
    fold: tuple[int, int] | None = None  # The fold's number, and the number of folds.

    @classmethod
    def of(cls, corpus: Corpus, held: ndarray, fold: tuple[int, int] | None) -> "Holdout":
        unit = _unit_of(corpus)
        return cls(unit, tuple(np.unique(_hashes(corpus, unit)[held]).tolist()), fold)

    def mask(self, corpus: Corpus) -> ndarray:
        return np.isin(_hashes(corpus, self.unit), np.array(self.hashes, np.uint64))


class HeldByPosition(NamedTuple):
    """The holdout of a run that stored none, and whose choice `share_by_position` repeats."""

    known_ids: frozenset[str]  # Validation utterances that its records name, to check the choice.


class History(NamedTuple):
    """The facts from a run's earlier training that decide its splits."""

    holdout: Holdout | HeldByPosition | None = None  # None before its first start.
    trained: ndarray = identity.NONE  # The identities of all that its weights have trained on.


def share(corpus: Corpus, target_share: float) -> ndarray:
    """Mark the groups whose hash is in the lowest share of the range, whatever the others are.

    Other groups matter only at the limits: one on each side, ten hours, and about twice the share.
    """
    unit = _unit_of(corpus)
    hashes, group = np.unique(_hashes(corpus, unit), return_inverse=True)
    seconds = np.bincount(group, np.nan_to_num(corpus.seconds), len(hashes))
    order = seconds.nonzero()[0]
    if len(order) < 2:
        return np.zeros(len(corpus), bool)
    max_seconds = min((2 * target_share + 0.1) * seconds.sum(), _MAX_SECONDS)
    is_chosen = hashes[order] < target_share * 2.0**64
    if unit == "utterance":
        is_chosen[:_FEWEST_UTTERANCES] = True
    is_chosen &= seconds[order].cumsum() <= max_seconds
    is_chosen[0], is_chosen[-1] = True, False
    return np.isin(group, order[is_chosen])


def untrained(corpus: Corpus, usual: ndarray, is_trained: ndarray) -> Holdout:
    """Hold out as much audio as the `usual` choice has, or the nearest, from untrained groups.

    The groups of that choice come first. If every speaker has trained audio, utterances are taken.
    """
    for unit in dict.fromkeys([_unit_of(corpus), "utterance"]):
        hashes, group = np.unique(_hashes(corpus, unit), return_inverse=True)
        seconds = np.bincount(group, np.nan_to_num(corpus.seconds), len(hashes))
        order = ((seconds > 0) & (np.bincount(group, is_trained) == 0)).nonzero()[0]
        if len(order):
            order = order[(np.bincount(group, usual)[order] == 0).argsort(kind="stable")]
            before = seconds[order].cumsum() - seconds[order]
            chosen = order[before < np.nansum(corpus.seconds[usual])]
            return Holdout(unit, tuple(sorted(hashes[chosen].tolist())))
    raise InputError(
        "The weights that this run starts from have trained on all of its corpus, so nothing can "
        "be held out. Add a validation split of other speech, or set data.train_on_validation."
    )


def fold(corpus: Corpus, number: int, count: int) -> ndarray:
    """Mark one fold. Groups are dealt from the longest down, each to the fold with least audio."""
    group, seconds, order = _shuffled_groups(corpus)
    if len(order) < count:
        unit = _unit_of(corpus)
        raise InputError(f"data.folds is {count}, and there are {len(order)} {unit}s. Lower it.")
    totals, folds = np.zeros(count), np.zeros(len(seconds), int)
    for chosen in order[(-seconds[order]).argsort(kind="stable")]:
        folds[chosen] = totals.argmin()
        totals[folds[chosen]] += seconds[chosen]
    return folds[group] == number


def share_by_position(corpus: Corpus, target_share: float) -> ndarray:
    """Repeat the choice of a run that stored no `Holdout`. Any change to the corpus changes it."""
    group, seconds, order = _shuffled_groups(corpus)
    if len(order) < 2:
        return np.zeros(len(corpus), bool)
    target = min(target_share * seconds.sum(), _MAX_SECONDS)
    return np.isin(group, order[: abs(seconds[order].cumsum() - target)[:-1].argmin() + 1])


def _unit_of(corpus: Corpus) -> str:
    speakers = corpus.speakers
    return "speaker" if speakers.all() and len(np.unique(speakers)) >= 2 else "utterance"


def _hashes(corpus: Corpus, unit: str | None) -> ndarray:
    return scramble(corpus.speakers) if unit == "speaker" else corpus.names


def _shuffled_groups(corpus: Corpus) -> tuple[ndarray, ndarray, ndarray]:
    """Return each utterance's group, each group's seconds, and the groups with audio, shuffled."""
    by_speaker = _unit_of(corpus) == "speaker"
    _, group = np.unique(corpus.speakers if by_speaker else corpus.positions, return_inverse=True)
    seconds = np.bincount(group, np.nan_to_num(corpus.seconds))
    order = np.random.RandomState(0).permutation(len(seconds))  # Its stream is frozen for good.
    return group, seconds, order[seconds[order] > 0]
