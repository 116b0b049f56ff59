"""Which utterances make each batch, and which rank gets which. Only lengths are looked at."""

import bisect
import functools
import heapq
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

# Lengths are jittered by this share before sorting, so that batches differ between epochs.
_JITTER = 0.025
# Shards are joined until they hold this many batches. With fewer, a batch's lengths differ more;
# with more, a batch reads more Parquet row groups, each of them whole.
_BATCHES_A_POOL = 4


@dataclass(frozen=True)
class Plan:
    """An epoch's global batches: a pure function of the seed, the epoch and the corpus."""

    order: ndarray  # Of utterances.
    places: ndarray  # The same, but that further copies of an utterance have places of their own.
    bounds: ndarray  # [batches, 2]: each batch's start and end in `order`

    def __len__(self) -> int:
        return len(self.bounds)

    def first(self, count: int | None) -> "Plan":
        return Plan(self.order, self.places, self.bounds[:count])

    def __getitem__(self, batch: int) -> ndarray:
        start, end = self.bounds[batch]
        return self.places[start:end]


def plan_epoch(
    seconds: ndarray,
    batch_size: int | None,
    batch_seconds: float | None,
    seed: int,
    epoch: int,
    shards: ndarray | None = None,
    weights: ndarray | None = None,
    fill: bool = True,
    copies: tuple[ndarray, ndarray] | None = None,
) -> Plan:
    """Batches of similar length in random order.

    With `shards`, a batch comes from few of them. Without `fill` it comes from one, however small.
    `copies` has each place's utterance and which copy of it that is. The epoch is then dealt into
    rounds, each with at most one copy of an utterance, and each round is sorted by itself.
    """
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    rng = np.random.RandomState([seed % 2**32, seed >> 32, epoch])
    members = np.arange(len(seconds))
    if weights is not None:
        counts = np.floor(weights + rng.random_sample(len(weights))).astype(int)
        members = np.repeat(members, counts) if counts.any() else members[:1]
    keys = -seconds[members] * rng.uniform(1 - _JITTER, 1 + _JITTER, len(members))
    rounds, num_rounds = np.zeros(len(members), int), 1
    if copies:
        utterances, numbers = copies
        num_rounds = int(numbers.max()) + 1
        first_rounds = rng.permutation(int(utterances.max()) + 1)
        rounds = (first_rounds[utterances] + numbers)[members] % num_rounds
    if shards is None:
        sorting = np.lexsort([keys, rounds]) if copies else keys.argsort(kind="stable")
        order, ends = members[sorting], [len(members)]
    else:
        # A shard is ranked by its first utterance, since its hash depends on where it lies.
        _, first, group = np.unique(shards[members], return_index=True, return_inverse=True)
        if fill:
            shares = np.maximum(
                seconds[members] / (batch_seconds or np.inf), 1 / (batch_size or np.inf)
            )
            shuffled = first.argsort()[rng.permutation(len(first))]
            pool = _pools(np.bincount(group, shares) / num_rounds, shuffled)[group]
            # Pools sort in turns up and down, so a batch that spans two has similar lengths too.
            order = members[np.lexsort([np.where(pool % 2, -keys, keys), pool, rounds])]
            ends = [len(members)]
        else:
            sorting = np.lexsort([keys, rounds, first[group]])
            order = members[sorting]
            ends = [*(np.diff(group[sorting]).nonzero()[0] + 1).tolist(), len(members)]

    starts = [0]
    for end in ends:
        while (start := starts[-1]) < end:
            count = min(batch_size or end, end - start)
            if batch_seconds:
                count = _affordable(seconds, order[start : start + count], batch_seconds)
            starts.append(start + count)
    bounds = np.stack([starts[:-1], starts[1:]], 1)
    return Plan(copies[0][order] if copies else order, order, bounds[rng.permutation(len(bounds))])


def _pools(batches: ndarray, order: ndarray) -> ndarray:
    """The pool of each shard, given how many batches each holds and the order to take them in."""
    pools, pool, held = np.empty(len(order), int), 0, 0.0
    for shard in order.tolist():
        pools[shard], held = pool, held + batches[shard]
        if held >= _BATCHES_A_POOL:
            pool, held = pool + 1, 0.0
    return pools


def share_out(
    batch: ndarray,
    seconds: ndarray,
    num_ranks: int,
    max_seconds: float | None = None,
    padded_seconds: Callable[[float, int], float] = operator.mul,
) -> list[list[list[int]]]:
    """For each rank, its micro-batches of this batch. All get equally many, some maybe empty.

    `padded_seconds` prices a micro-batch by its longest utterance and their number.
    """
    shares: list[list[int]] = [[] for _ in range(num_ranks)]
    loads = [(0.0, rank) for rank in range(num_ranks)]
    longest_first = batch[(-seconds[batch]).argsort(kind="stable")]
    for position, length in zip(longest_first.tolist(), seconds[longest_first].tolist()):
        load, rank = loads[0]
        shares[rank].append(position)
        heapq.heapreplace(loads, (load + length, rank))

    def cut(share: list[int], wanted: int) -> list[list[int]]:
        """Into even pieces, and more than are wanted only if those would be too large."""
        pieces: list[list[int]] = []
        while share:
            count = -(-len(share) // max(wanted - len(pieces), 1))
            if max_seconds:
                price = functools.partial(padded_seconds, float(seconds[share[0]]))
                count = 1 + bisect.bisect(range(2, count + 1), max_seconds, key=price)
            pieces.append(sorted(share[:count]))  # Archives are read front to back.
            share = share[count:]
        return pieces + [[] for _ in range(wanted - len(pieces))]

    most = max(len(cut(share, 1)) for share in shares)
    return [cut(share, most) for share in shares]


def _affordable(seconds: ndarray, candidates: ndarray, budget: float) -> int:
    """How many of the first candidates fit the budget once padded; at least one."""
    lengths = seconds[candidates[: int(budget / max(seconds[candidates[0]], 1e-3)) + 1]]
    costs = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
    return max(int(costs.searchsorted(budget, "right")), 1)
