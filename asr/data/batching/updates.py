"""Work out and load a rank's share of each update of an epoch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.data.audio.parquet import RowGroups
from asr.data.batching.batch import Batch, Packed
from asr.data.batching.examples import Example, Examples
from asr.data.batching.plan import Follower, Joins, Plan, RowCost, audio_cost, batch_cost, share_out
from asr.data.features.frontend import Frontend

_BATCHES_AHEAD = 32  # A row group stays in memory while one of this many batches has a part of it.


class Request(NamedTuple):
    """A request tells a loader worker all that it needs to load one update."""

    epoch: int
    positions: list[list[int]]  # The utterances of each micro-batch.
    contents: dict[int, bytes | None]  # The encoded audio that the rank has read, by position.
    followers: dict[int, list[Follower]]  # The rest of each join, by its first position.


@dataclass
class Updates:
    """One rank's micro-batches for each update of an epoch."""

    examples: Examples
    frontend: Frontend
    plan: Plan
    seconds: ndarray
    epoch: int = 0
    rank: int = 0
    num_ranks: int = 1
    max_seconds: float | None = None
    accumulate: int = 1
    joins: Joins | None = None
    rounded: bool = False  # If True, batches are padded to one of a few shapes.
    pack: Callable[[Batch], Packed] | None = None
    cost: RowCost = audio_cost

    def __len__(self) -> int:
        return -(-len(self.plan) // self.accumulate)

    def __getitem__(self, update: int) -> list[Batch]:
        return self.load(self.request(update))

    def request(self, update: int, row_groups: RowGroups | None = None) -> Request:
        """Describe an update. The rank reads `row_groups`, or each worker would read them again."""
        examples, request = self.examples, Request(self.epoch, self.positions(update), {}, {})
        if self.joins:
            for position in itertools.chain(*request.positions):
                request.followers[position] = self.joins.followers(position)
        if row_groups is None or examples.row_groups is None:
            return request
        followers = (slot for join in request.followers.values() for slot, _ in join)
        for position in itertools.chain(*request.positions, followers):
            request.contents[position] = examples.read_encoded_audio(position, row_groups)
        coming = range(len(self.plan))[(update + 1) * self.accumulate :][:_BATCHES_AHEAD]
        needed = (examples.row_groups[self.plan[number]].tolist() for number in coming)
        row_groups.keep_only(set().union(*needed))
        return request

    def load(self, request: Request, compact: bool = False) -> list[Batch]:
        """Load the micro-batches of a request, which may be for any epoch of these examples."""
        batches = []
        for positions in request.positions:
            rows = [row for position in positions for row in self._rows(position, request)]
            batches.append(Batch(rows, self.frontend, self.examples.stage, self.rounded, compact))
        return self.packed(batches)

    def examples_at(self, position: int) -> list[Example]:
        """Load the utterance or the join that is planned under this position."""
        followers = {position: self.joins.followers(position)} if self.joins else {}
        return self._rows(position, Request(self.epoch, [], {}, followers))

    def _rows(self, position: int, request: Request) -> list[Example]:
        followers = request.followers.get(position, [])
        return self.examples.load_planned(position, followers, request.epoch, request.contents)

    def dummies(self, update: int) -> list[Batch]:
        """Return as many micro-batches as this update has, each without an utterance."""
        return self.load(Request(self.epoch, [[] for _ in self.positions(update)], {}, {}))

    def packed(self, batches: list[Batch]) -> list[Batch]:
        for batch in batches:
            if self.pack and not hasattr(batch, "packed"):
                batch.packed = self.pack(batch)
        return batches

    def positions(self, update: int) -> list[list[int]]:
        """Return the positions of the utterances in each micro-batch of an update."""
        step = self.frontend.step_seconds if self.rounded else None
        price = partial(batch_cost, self.cost, step)
        in_stretches = self.plan.offsets is not None
        sharing = self.seconds, self.num_ranks, self.max_seconds, price, in_stretches
        numbers = range(len(self.plan))[update * self.accumulate :][: self.accumulate]
        shares = (
            share_out(batch, *sharing, self.label_counts(batch), self.cost)[self.rank]
            for batch in map(self.plan.__getitem__, numbers)
        )
        return list(itertools.chain(*shares))

    def label_counts(self, slots: ndarray) -> ndarray:
        """Count the labels of these slots and of their joins, or give zeros if labels are free."""
        is_shared_out = self.num_ranks > 1 or self.max_seconds
        if not (is_shared_out and self.cost(1.0, 1.0) != self.cost(1.0, 0.0)):
            return np.zeros(len(slots))
        return np.array(list(map(self.count_labels, slots.tolist())))

    def count_labels(self, slot: int) -> int:
        followers = self.joins.followers(slot) if self.joins else []
        return sum(map(self.examples.count_labels, [slot, *(other for other, _ in followers)]))

    def largest_share(self, cost: Callable[[ndarray], ndarray] = np.asarray) -> tuple[int, float]:
        """Estimate the most utterances, and the most padded audio, that a rank gets of a batch."""
        starts, ends = self.plan.bounds[self.plan.bounds[:, 0].argsort()].T
        # The appended zero lets the last batch end, and every second result lies between batches.
        seconds = np.append(self.seconds[self.plan.slots], 0)
        longest = np.maximum.reduceat(seconds, np.column_stack([starts, ends]).ravel())[::2]
        rows = -((starts - ends) // self.num_ranks)
        return int(rows.max()), float((rows * cost(longest)).max())
