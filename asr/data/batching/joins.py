"""Choose the utterances that an epoch joins end to end, so that a model hears more than one clip.

Every utterance is still used once an epoch, either alone or in one join. The choice depends only
on the seed, the epoch and the corpus.
"""

import random
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.data.features.augment import draw_shares

_NO_PAUSE_SHARE = 0.4
_LONGEST_PAUSE_SECONDS = 1.5

# An utterance that follows another in a join: its place, and the seconds of pause before it.
Follower = tuple[int, float]


class Joins(NamedTuple):
    """Each array has an entry for each place. A join is planned under the place of its first."""

    following: ndarray  # The place of the next utterance in the join, or -1.
    pauses: ndarray  # The seconds of pause before this utterance, if it follows another.
    seconds: ndarray  # The length of the whole join that starts here, or of the lone utterance.
    is_first: ndarray  # False for a follower.

    def followers(self, place: int) -> list[Follower]:
        followers = []
        while (place := int(self.following[place])) >= 0:
            followers.append((place, float(self.pauses[place])))
        return followers


def draw_joins(
    keys: ndarray,
    seconds: ndarray,
    kinds: list[ndarray],
    probability: float,
    longest_seconds: float,
    rng: random.Random,
) -> Joins:
    """Shuffle the chosen utterances, and join neighbours for as long as they fit the limit.

    Only utterances that agree in each of `kinds` are joined. These are their shards, so that a
    join is read from one place, and their weights, so that each keeps its share of the epoch.
    """
    shares = draw_shares(keys, rng)
    pauses = (draw_shares(keys, rng) - _NO_PAUSE_SHARE).clip(min=0) / (1 - _NO_PAUSE_SHARE)
    pauses *= _LONGEST_PAUSE_SECONDS
    chosen = np.flatnonzero(shares < probability)
    chosen = chosen[np.lexsort([shares[chosen], *(kind[chosen] for kind in kinds)])]
    is_like_last = np.arange(len(chosen)) > 0
    for kind in kinds:
        is_like_last[1:] &= kind[chosen[1:]] == kind[chosen[:-1]]

    joins = Joins(np.full(len(keys), -1), pauses, seconds.copy(), np.ones(len(keys), bool))
    first = last = 0
    added = (pauses + seconds)[chosen].tolist()
    for place, may_follow, more in zip(chosen.tolist(), is_like_last.tolist(), added):
        if may_follow and joins.seconds[first] + more <= longest_seconds:
            joins.seconds[first] += more
            joins.following[last], joins.is_first[place] = place, False
        else:
            first = place
        last = place
    return joins
