"""Plan an epoch from lengths alone: its joins, its batches, their shapes and each rank's share.

The plan depends only on the seed, the epoch and the corpus. It uses each utterance once, either
alone or in one join. Batches are padded to a few shapes, so that libraries reuse their own plans.
"""

import bisect
import functools
import heapq
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from asr.data.features.augment import draw_shares
from asr.data.features.frontend import Frontend

# Lengths are jittered by this share before sorting, so that batches differ between epochs.
_JITTER = 0.025
# Shards are joined until they hold this many batches. With fewer, a batch's lengths differ more;
# with more, a batch reads from more shards.
_BATCHES_A_POOL = 4
# A window of Parquet row groups holds at least this much, and stays in memory for its batches.
_BATCHES_A_WINDOW, _SECONDS_A_WINDOW = 16, 10 * 3600
_LANES, _FEWEST_GROUPS_A_LANE = 8, 2
_NO_PAUSE_SHARE = 0.4
_LONGEST_PAUSE_SECONDS = 1.5

# An utterance that follows another in a join: its slot, and the seconds of pause before it.
Follower = tuple[int, float]
# Prices a padded row by its seconds and its labels, which are both numbers or both arrays.
RowCost = Callable[[Any, Any], Any]
LONGEST_WINDOW_SECONDS = 40


def audio_cost(seconds: Any, labels: Any) -> Any:
    return seconds


@dataclass(frozen=True)
class Plan:
    """An epoch's global batches: a pure function of the seed, the epoch and the corpus."""

    order: ndarray  # The utterances' positions in the corpus, in the order of the epoch.
    slots: ndarray  # The slots in that order. Each further copy of an utterance has its own slot.
    bounds: ndarray  # [batches, 2]: each batch's start and end in `order`
    # With row groups: how far into its window each utterance of `order` is stored, from 0 to 1.
    offsets: ndarray | None = None

    def __len__(self) -> int:
        return len(self.bounds)

    def first(self, count: int | None) -> "Plan":
        return replace(self, bounds=self.bounds[:count])

    def __getitem__(self, batch: int) -> ndarray:
        start, end = self.bounds[batch]
        slots = self.slots[start:end]
        if self.offsets is None:
            return slots
        return slots[self.offsets[start:end].argsort(kind="stable")]


def plan_epoch(
    seconds: ndarray,
    batch_size: int | None,
    batch_seconds: float | None,
    seed: int,
    epoch: int,
    shards: ndarray | None = None,
    weights: ndarray | None = None,
    copies: tuple[ndarray, ndarray] | None = None,
    row_groups: ndarray | None = None,
    is_planned: ndarray | None = None,
) -> Plan:
    """Plan batches of utterances of similar length, in random order.

    With `shards`, each batch comes from few shards.
    `copies` has each slot's utterance and which copy of it that is. The epoch is then dealt into
    rounds, each with at most one copy of an utterance, and each round is sorted by itself.
    With `row_groups`, the epoch passes through one window of row groups after another.
    `is_planned` is False for each utterance that follows another in a join.
    """
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    rng = np.random.RandomState([seed % 2**32, seed >> 32, epoch])
    members = np.arange(len(seconds)) if is_planned is None else np.flatnonzero(is_planned)
    if weights is not None:
        counts = np.floor(weights + rng.random_sample(len(weights))).astype(int)[members]
        members = np.repeat(members, counts) if counts.any() else members[:1]
    keys = -seconds[members] * rng.uniform(1 - _JITTER, 1 + _JITTER, len(members))
    rounds, num_rounds = np.zeros(len(members), int), 1
    if copies:
        utterances, numbers = copies
        num_rounds = int(numbers.max()) + 1
        first_rounds = rng.permutation(int(utterances.max()) + 1)
        rounds = (first_rounds[utterances] + numbers)[members] % num_rounds
    shares = np.maximum(seconds[members] / (batch_seconds or np.inf), 1 / (batch_size or np.inf))
    windows = offsets = None
    if row_groups is not None:
        most = min(shares.sum() / _BATCHES_A_WINDOW, seconds[members].sum() / _SECONDS_A_WINDOW)
        sorting, windows, offsets = _in_windows(row_groups[members], keys, rounds, most, rng)
    elif shards is None:
        sorting = np.lexsort([keys, rounds]) if copies else keys.argsort(kind="stable")
    else:
        # A shard is ranked by its first utterance, since its hash depends on where it lies.
        _, first, group = np.unique(shards[members], return_index=True, return_inverse=True)
        shuffled = first.argsort()[rng.permutation(len(first))]
        pool = _pools(np.bincount(group, shares) / num_rounds, shuffled)[group]
        # Pools sort alternately up and down, so a batch that spans two has similar lengths too.
        sorting = np.lexsort([np.where(pool % 2, -keys, keys), pool, rounds])
    order, starts = members[sorting], [0]
    while (start := starts[-1]) < len(members):
        count = min(batch_size or len(members), len(members) - start)
        if batch_seconds:
            count = _affordable(seconds, order[start : start + count], batch_seconds)
        starts.append(start + count)
    bounds = np.stack([starts[:-1], starts[1:]], 1)
    bounds = bounds[rng.permutation(len(bounds))]
    if windows is not None:  # A batch that spans two windows comes between theirs.
        bounds = bounds[(windows[bounds[:, 0]] + windows[bounds[:, 1] - 1]).argsort(kind="stable")]
    return Plan(copies[0][order] if copies else order, order, bounds, offsets)


def _in_windows(
    row_groups: ndarray,
    keys: ndarray,
    rounds: ndarray,
    most_windows: float,
    rng: np.random.RandomState,
) -> tuple[ndarray, ndarray, ndarray]:
    """Order utterances so that a rank can take its shares of many batches from few row groups.

    The shuffled row groups are cut into windows, and each window into lanes with equally many
    utterances. Each lane is sorted by length, and the lanes are interleaved. So any batch takes
    equal parts of all lanes, and a rank that takes the same stretch of each batch keeps to its
    own row groups. Return the order, and in that order each utterance's window and offset in it.
    """
    count, num_rounds = len(keys), int(rounds.max()) + 1
    # An utterance outside Parquet is a group by itself. Groups are ranked by their first utterance,
    # since their hash depends on where the corpus lies.
    labels = np.where(row_groups, row_groups.astype(np.int64), -1 - np.arange(count))
    _, firsts, groups = np.unique(labels, return_index=True, return_inverse=True)
    shuffled = rng.permutation(count)[firsts][groups]
    stream = np.lexsort([shuffled, rounds])

    num_windows = max(int(most_windows / num_rounds), 1) * num_rounds
    num_lanes = len(firsts) * num_rounds // (num_windows * _FEWEST_GROUPS_A_LANE)
    num_lanes = min(max(num_lanes, 1), _LANES)
    lanes = np.arange(count) * (num_windows * num_lanes) // count
    windows, offsets = lanes // num_lanes, np.arange(count) * num_windows % count / count
    # Windows sort alternately up and down, so a batch that spans two has similar lengths too.
    by_length = np.lexsort([np.where(windows % 2, -keys[stream], keys[stream]), lanes])
    depths = np.arange(count) - lanes.searchsorted(lanes)
    order = by_length[np.lexsort([depths, windows])]
    return stream[order], windows[order], offsets[order]


def _pools(batches: ndarray, order: ndarray) -> ndarray:
    """Assign each shard to a pool, given the batches that each holds and the order to take."""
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
    price: Callable[[float, float, int], float] = lambda seconds, labels, rows: seconds * rows,
    in_stretches: bool = False,
    labels: ndarray | None = None,
    row_cost: RowCost = audio_cost,
) -> list[list[list[int]]]:
    """Split a batch into micro-batches for each rank. All get equally many, some maybe empty.

    Ranks are balanced by `row_cost`. `labels` counts those of the batch's own utterances. `price`
    takes a micro-batch's longest audio, its most labels and its number of rows. With
    `in_stretches`, ranks take equally many utterances in the batch's order, whatever their lengths.
    """
    shares: list[list[int]] = [[] for _ in range(num_ranks)]  # Indices into the batch.
    loads = [(0.0, rank) for rank in range(num_ranks)]
    lengths, labels = seconds[batch], np.zeros(len(batch)) if labels is None else labels
    costs = row_cost(lengths, labels).tolist()
    for index in (-lengths).argsort(kind="stable").tolist():
        load, rank = loads[0]
        shares[index * num_ranks // len(batch) if in_stretches else rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))

    def price_of(share: list[int], count: int) -> float:
        return price(float(lengths[share[0]]), float(labels[share[:count]].max()), count)

    def cut(share: list[int], fewest: int) -> list[list[int]]:
        """Cut a share into `fewest` even pieces, or into more if those would be too large."""
        pieces: list[list[int]] = []
        while share:
            count = -(-len(share) // max(fewest - len(pieces), 1))
            if max_seconds:
                key = functools.partial(price_of, share)
                count = 1 + bisect.bisect(range(2, count + 1), max_seconds, key=key)
            pieces.append(sorted(batch[share[:count]].tolist()))  # Archives are read front to back.
            share = share[count:]
        return pieces + [[] for _ in range(fewest - len(pieces))]

    most = max(len(cut(share, 1)) for share in shares)
    return [cut(share, most) for share in shares]


def _affordable(seconds: ndarray, candidates: ndarray, budget: float) -> int:
    """Count the first candidates that fit the budget once padded, and return at least one."""
    lengths = seconds[candidates[: int(budget / max(seconds[candidates[0]], 1e-3)) + 1]]
    costs = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
    return max(int(costs.searchsorted(budget, "right")), 1)


class Joins(NamedTuple):
    """An epoch's joins, as arrays by slot. A join is planned under its first utterance's slot."""

    following: ndarray  # The slot of the next utterance in the join, or -1.
    pauses: ndarray  # The seconds of pause before this utterance, if it follows another.
    seconds: ndarray  # The length of the whole join that starts here, or of the lone utterance.
    is_first: ndarray  # False for a follower.

    def followers(self, slot: int) -> list[Follower]:
        followers = []
        while (slot := int(self.following[slot])) >= 0:
            followers.append((slot, float(self.pauses[slot])))
        return followers


def draw_joins(
    keys: ndarray,
    seconds: ndarray,
    kinds: list[ndarray],
    probability: float,
    longest_seconds: float,
    rng: random.Random,
    longest_pause: float = _LONGEST_PAUSE_SECONDS,
    label_shares: ndarray | None = None,
) -> Joins:
    """Shuffle the chosen utterances, and join neighbours for as long as they fit the limit.

    Only utterances that agree in each of `kinds` are joined. These are their shards, so that a
    join is read from one shard, and their weights, so that each keeps its share of the epoch.
    `label_shares` are what each takes of the labels that a join has room for.
    """
    shares = draw_shares(keys, rng)
    pauses = (draw_shares(keys, rng) - _NO_PAUSE_SHARE).clip(min=0) / (1 - _NO_PAUSE_SHARE)
    pauses *= longest_pause
    chosen = np.flatnonzero(shares < probability)
    chosen = chosen[np.lexsort([shares[chosen], *(kind[chosen] for kind in kinds)])]
    is_like_last = np.arange(len(chosen)) > 0
    for kind in kinds:
        is_like_last[1:] &= kind[chosen[1:]] == kind[chosen[:-1]]

    joins = Joins(np.full(len(keys), -1), pauses, seconds.copy(), np.ones(len(keys), bool))
    first, last, filled = 0, 0, 0.0
    needed = np.zeros(len(keys)) if label_shares is None else label_shares
    columns = chosen, is_like_last, (pauses + seconds)[chosen], needed[chosen]
    for slot, may_follow, extra, share in zip(*(column.tolist() for column in columns)):
        filled += share
        if may_follow and joins.seconds[first] + extra <= longest_seconds and filled <= 1:
            joins.seconds[first] += extra
            joins.following[last], joins.is_first[slot] = slot, False
        else:
            first, filled = slot, share
        last = slot
    return joins


def rounded_rows(count: int) -> int:
    """Round a number of rows up: exactly up to 16, then to eight sizes for each doubling."""
    return _round_up(count, significant_bits=4)


def rounded_steps(count: int) -> int:
    """Round up a length in steps of 8 frames. Long ones hold most audio, so they round finer."""
    return _round_up(count, significant_bits=4 if count < 128 else 5)


def bucket_steps(count: int) -> int:
    """Round up the length of a window in inference, to four sizes for each doubling."""
    return _round_up(count, significant_bits=3)


def window_seconds_for(frontend: Frontend, longest_seconds: float | None) -> float:
    """Return the most audio that a model gets at once, from its longest training utterance.

    That utterance's length may be unknown. Longer recordings are recognised in windows of the
    returned length, and training joins utterances up to it. A front end may fix that length.
    """
    fitted = min(max(1.5 * (longest_seconds or 16), 6), LONGEST_WINDOW_SECONDS)
    return frontend.window_seconds or fitted


def batch_cost(
    row_cost: RowCost, step_seconds: float | None, longest: float, labels: float, rows: int
) -> float:
    """Price a batch by its longest audio and target. With `step_seconds`, its shape is rounded."""
    if step_seconds is None:
        return rows * row_cost(longest, labels)
    steps = rounded_steps(math.floor(longest / step_seconds) + 1)
    return rounded_rows(rows) * row_cost(steps * step_seconds, labels)


def _round_up(count: int, significant_bits: int) -> int:
    step = 1 << max(count.bit_length() - significant_bits, 0)
    return count + -count % step
