"""Sum over a lattice's paths.

    arriving[t, s] = logsumexp over arcs k of (alpha[t - 1, source[k, s]] + arc[k, s])
    alpha[t, s]    = arriving[t, s] + x[t, label s]

Each alpha is kept as a float64 score plus the logarithm of a float32 factor, and the factors are
folded into the scores only every few frames. The forward pass stores each arc's share of its sum,
and the backward pass splits the posteriors along those.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.criteria.lattice import PackedLattice
from asr.support.native.jit import inner, kernel
from asr.support.native.vector import exp, f32

_NEVER = -np.inf
_NEGLIGIBLE = 1e-12
# A frame multiplies a factor by its state's number of arcs at most.
_FRAMES_BETWEEN_FOLDS = 6
u1 = np.uint64(1)  # An unsigned index needs no test for being negative.

Arcs = tuple[ndarray, ndarray, ndarray]  # Each state's bounds, and each arc's origin and weight.
Alphas = tuple[ndarray, ndarray]  # Scores and factors.


class LatticeSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor
    ) -> Tensor:
        total = torch.empty(len(scores), dtype=torch.float64)
        grad_scores, grad_arcs = torch.zeros_like(scores), torch.zeros_like(arcs)
        _sum(scores, arcs, *lattice[:5], lengths, total, grad_scores, grad_arcs)
        ctx.save_for_backward(grad_scores, grad_arcs)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        weights = weights.float()[:, None, None]
        return *(gradient * weights for gradient in ctx.saved_tensors), None, None


@inner
def _list_arcs(
    sources: ndarray, arcs: ndarray, bounds: ndarray, origins: ndarray, weights: ndarray
) -> None:
    """List the arcs without padding. State s gets those from bounds[s] to bounds[s + 1]."""
    count = 0
    for s in range(len(bounds) - 1):
        for k in range(len(sources)):
            if sources[k, s] >= 0:
                origins[count], weights[count] = sources[k, s], arcs[k, s]
                count += 1
        bounds[s + 1] = count


@inner
def _reach(
    bounds: ndarray, origins: ndarray, starts: ndarray, ends: ndarray, first: ndarray, rest: ndarray
) -> None:
    """Find the first frame that can reach each state, and the fewest frames that must follow it."""
    for s in range(len(first)):
        first[s] = 0 if starts[s] else 2**30
        for a in range(bounds[s], bounds[s + 1]):
            first[s] = min(first[s], first[origins[a]] + 1)
        rest[s] = 0 if ends[s] else 2**30
    for s in range(len(first) - 1, -1, -1):
        for a in range(bounds[s], bounds[s + 1]):
            rest[origins[a]] = min(rest[origins[a]], rest[s] + 1)


@inner
def _exponentiate(gaps: ndarray) -> None:
    for a in range(len(gaps)):
        gaps[a] = exp(gaps[a])


@inner
def _arrive(
    before: Alphas, arcs: Arcs, low: int, high: int, shares: ndarray, after: Alphas
) -> None:
    """Sum the arcs into the states from `low` to `high`."""
    (bounds, origins, weights), (scores, factors) = arcs, before
    for s in range(np.uint64(low), np.uint64(high)):
        peak = -1e300
        for a in range(bounds[s], bounds[s + u1]):
            peak = max(peak, scores[origins[a]] + weights[a])
        for a in range(bounds[s], bounds[s + u1]):
            shares[a] = f32(scores[origins[a]] + weights[a] - peak)
        after[0][s] = peak
    _exponentiate(shares[bounds[low] : bounds[high]])
    for s in range(np.uint64(low), np.uint64(high)):
        total = f32(0)
        for a in range(bounds[s], bounds[s + u1]):
            shares[a] *= factors[origins[a]]
            total += shares[a]
        after[1][s] = total


@inner
def _forward(
    x: ndarray,
    labels: ndarray,
    arcs: Arcs,
    reach: ndarray,
    shares: ndarray,
    scores: ndarray,
    factors: ndarray,
) -> None:
    """Run the recursion. `scores` and `factors` have two rows, which the frames use in turn."""
    frames, states = len(shares), scores.shape[1]
    for t in range(frames):
        low, high = 0, states  # The states that a whole path can visit in this frame.
        while low < high and reach[1, low] >= frames - t:
            low += 1
        while low < high and reach[0, high - 1] > t:
            high -= 1
        score, factor, row = scores[t % 2], factors[t % 2], x[t]
        score[:], factor[:] = _NEVER, 1
        if t:
            before = scores[1 - t % 2], factors[1 - t % 2]
            _arrive(before, arcs, low, high, shares[t], (score, factor))
        for s in range(np.uint64(low), np.uint64(high)):
            arriving = score[s] if t else _NEVER if reach[0, s] else 0.0
            score[s] = arriving + row[np.uint64(labels[s])]
        if t % _FRAMES_BETWEEN_FOLDS == 0 or t == frames - 1:
            for s in range(low, high):
                score[s], factor[s] = score[s] + math.log(factor[s]), 1


@inner
def _sum_end_states(alpha: ndarray, ends: ndarray, posterior: ndarray) -> float:
    """Return the score of all paths, and write each state's posterior in the last frame."""
    peak, total = -1e300, 0.0
    for s in range(len(alpha)):
        peak = max(peak, alpha[s] if ends[s] else _NEVER)
    for s in range(len(alpha)):
        posterior[s] = math.exp(alpha[s] - peak) if ends[s] else 0.0
        total += posterior[s]
    for s in range(len(alpha)):
        posterior[s] /= total
    return peak + math.log(total)


@inner
def _backward(
    posterior: ndarray, labels: ndarray, arcs: Arcs, shares: ndarray, grad_x: ndarray, uses: ndarray
) -> None:
    """Split the posteriors backwards. No source comes after its state, so one row holds them."""
    bounds, origins, _ = arcs
    for t in range(len(shares) - 1, -1, -1):
        row, share = grad_x[t], shares[t]
        for s in range(np.uint64(len(posterior))):
            weight, posterior[s] = posterior[s], 0.0
            if weight <= _NEGLIGIBLE:  # NaN is not skipped, so it reaches the gradient.
                continue
            row[np.uint64(labels[s])] += weight
            if t:
                total = 0.0
                for a in range(bounds[s], bounds[s + u1]):
                    total += share[a]
                weight /= total
                for a in range(bounds[s], bounds[s + u1]):
                    posterior[origins[a]] += weight * share[a]
                    uses[a] += weight * share[a]


@inner
def _pad_arcs(sources: ndarray, states: int, uses: ndarray, grad_arcs: ndarray) -> None:
    count = 0
    for s in range(states):
        for k in range(len(sources)):
            if sources[k, s] >= 0:
                grad_arcs[k, s] = uses[count]
                count += 1


@kernel
def _sum(
    scores: ndarray,
    arcs: ndarray,
    labels: ndarray,
    sources: ndarray,
    starts: ndarray,
    ends: ndarray,
    counts: ndarray,
    lengths: ndarray,
    totals: ndarray,
    grad_scores: ndarray,
    grad_arcs: ndarray,
) -> None:
    for b in prange(len(scores)):
        frames, states, size = lengths[b], counts[b], sources.shape[1] * counts[b]
        totals[b] = _NEVER
        if not frames or not states:
            continue
        bounds, origins = np.zeros(states + 1, np.uint32), np.empty(size, np.uint32)
        weights, reach = np.empty(size), np.empty((2, states), np.int64)
        _list_arcs(sources[b], arcs[b], bounds, origins, weights)
        _reach(bounds, origins, starts[b], ends[b], reach[0], reach[1])
        listed, shares = (bounds, origins, weights), np.empty((frames, bounds[states]), np.float32)
        alphas, factors = np.empty((2, states)), np.empty((2, states), np.float32)
        _forward(scores[b], labels[b], listed, reach, shares, alphas, factors)
        posterior, uses = np.empty(states), np.zeros(size)
        totals[b] = _sum_end_states(alphas[(frames - 1) % 2], ends[b], posterior)
        if totals[b] != _NEVER:
            _backward(posterior, labels[b], listed, shares, grad_scores[b], uses)
            _pad_arcs(sources[b], states, uses, grad_arcs[b])
