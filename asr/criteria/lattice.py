"""Represent the paths that spell a batch of targets as graphs with one label per state.

A path takes one state a frame. It enters a state from one of that state's sources, among which is
the state itself. States are numbered so that no source comes after its state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

NONE = -1
# The states searched in a frame. The band follows the best path, so hours of audio fit in memory.
BAND = 2048


class PackedLattice(NamedTuple):
    """A `Lattice` as the kernels take it, on the host."""

    labels: Tensor
    sources: Tensor
    starts: Tensor
    ends: Tensor
    counts: Tensor
    exits: Tensor  # Only a GPU reads these, so they may be empty.


class Lattice(NamedTuple):
    """A batch of graphs, on the host. A state past its row's count has no source and no start."""

    labels: ndarray  # [batch, states]
    sources: ndarray  # [batch, arcs, states], padded with NONE
    starts: ndarray  # [batch, states]: whether a path may start here
    ends: ndarray  # [batch, states]
    counts: ndarray  # [batch]

    @classmethod
    def stack(cls, lattices: Sequence["Lattice"], states: int = 1) -> "Lattice":
        arcs = max((lattice.sources.shape[1] for lattice in lattices), default=1)
        size = (len(lattices), max([states, *(lattice.labels.shape[1] for lattice in lattices)]))
        joined = cls(
            np.zeros(size, np.int64),
            np.full((size[0], arcs, size[1]), NONE, np.int32),
            np.zeros(size, bool),
            np.zeros(size, bool),
            np.zeros(size[0], np.int64),
        )
        for row, lattice in enumerate(lattices):
            for whole, part in zip(joined, lattice):
                whole[row : row + 1][tuple(slice(size) for size in part.shape)] = part
        return joined

    def packed(self, with_exits: bool) -> PackedLattice:
        exits = self.exits() if with_exits else np.empty(0, np.int32)
        return PackedLattice(*map(torch.from_numpy, (*self, exits)))

    def exits(self) -> ndarray:
        """Return each state's outgoing arcs [batch, arcs, states], as flat `sources` indices."""
        batch, _, states = self.sources.shape
        rows, arcs = (self.sources.reshape(batch, -1) != NONE).nonzero()
        owners = rows * states + self.sources.reshape(batch, -1)[rows, arcs]
        order = owners.argsort(kind="stable")
        owners, arcs = owners[order], arcs[order]
        ranks = np.arange(len(owners)) - owners.searchsorted(owners)
        exits = np.full((batch, ranks.max(initial=0) + 1, states), NONE, np.int32)
        exits[owners // states, ranks, owners % states] = arcs
        return exits


def spelling(pieces: ndarray, blank: int | None, forced: bool, allow_repeats: bool) -> Lattice:
    """Build one target's lattice, with a state for each matching piece and for each blank.

    `pieces[end, size - 1]` is the class that spells the `size` units before boundary `end`, or
    NONE. States are ordered by boundary, so all that may come before a piece are neighbours.
    """
    boundaries = len(pieces)
    slots = np.column_stack([pieces, np.full(boundaries, NONE if blank is None else blank)])
    end, column = (slots != NONE).nonzero()
    labels, is_blank = slots[end, column], column == pieces.shape[1]
    start = np.where(is_blank, end, end - column - 1)
    bounds = end.searchsorted(np.arange(boundaries + 1))

    # Counted back from the last state that ends where this one starts: the blank, if there is one.
    back = np.arange(np.diff(bounds).max())[:, None]
    before = bounds[start + 1] - 1 - back
    allowed = before >= bounds[start]
    if forced:
        allowed &= is_blank | (back == 0)
    if not allow_repeats:
        allowed &= is_blank | (labels[before.clip(0)] != labels)
    itself = np.where(is_blank, NONE, np.arange(len(labels)))  # A blank is among its `before`.
    sources = np.vstack([itself, np.where(allowed, before, NONE)])
    may_be_outer = is_blank | (not forced)
    starts, ends = (start == 0) & may_be_outer, (end == boundaries - 1) & may_be_outer
    return Lattice(labels[None], sources[None], starts[None], ends[None], np.array([len(labels)]))


def chain(labels: Sequence[int], blank: int | None) -> Lattice:
    """Build the lattice of labels in a row: CTC's with a blank, and ASG's without."""
    pieces = np.array([NONE, *labels])[:, None]
    return spelling(pieces, blank, forced=False, allow_repeats=blank is None)


def best_states(
    scores: ndarray, transitions: ndarray | None, lattice: Lattice, band: int = BAND
) -> list[int] | None:
    """Return the best path's state in each frame of [frames, classes], or None if none fits."""
    labels, sources, starts, ends, _ = (part[0] for part in lattice)
    if not len(labels):
        return None
    arcs, first = np.where(sources == NONE, -np.inf, 0.0), np.where(starts, 0.0, -np.inf)
    if transitions is not None:
        arcs += transitions[1 + labels, labels[sources]]
        first += transitions[0, labels]
    width = min(band, len(labels))
    choices = np.zeros((len(scores), width), np.uint8 if len(sources) < 256 else np.uint32)
    lows = np.zeros(len(scores), int)
    best, low = first + scores[0, labels], 0
    for frame in range(1, len(scores)):
        leader = low + int(best[low : low + width].argmax())
        before, low = low, min(max(leader - width // 2, low), len(labels) - width)
        inside = slice(low, low + width)
        arriving = best[sources[:, inside]] + arcs[:, inside]
        lows[frame], choices[frame] = low, arriving.argmax(0)
        best[before:low] = -np.inf
        best[inside] = arriving.max(0) + scores[frame, labels[inside]]

    best[~ends] = -np.inf
    if not np.isfinite(best.max()):
        return None
    states = [int(best.argmax())]
    for frame in range(len(scores) - 1, 0, -1):
        states.append(int(sources[choices[frame, states[-1] - lows[frame]], states[-1]]))
    return states[::-1]
