"""The sum over a lattice's paths.

    arriving[t, s] = logsumexp over arcs k of (alpha[t - 1, source[k, s]] + arc[k, s])
    alpha[t, s]    = arriving[t, s] + x[t, label s]

Scores are float64 and each correction is found in float32. The backward pass splits each state's
posterior among its arcs, and passes over the many states that no likely path visits.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.criteria.lattice import Lattice
from asr.native.jit import inner, kernel
from asr.native.vector import exp, f32

_NEVER = -np.inf
_NEGLIGIBLE = 1e-12


class LatticeSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, arcs: Tensor, lattice: Lattice, lengths: Tensor
    ) -> Tensor:
        total = torch.empty(len(scores), dtype=torch.float64)
        of_scores, of_arcs = torch.zeros_like(scores), torch.zeros_like(arcs)
        _sum(scores, arcs, *lattice, lengths, total, of_scores, of_arcs)
        ctx.save_for_backward(of_scores, of_arcs)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        weights = weights.float()[:, None, None]
        return *(each * weights for each in ctx.saved_tensors), None, None


@inner
def _list_arcs(
    sources: ndarray, arcs: ndarray, bounds: ndarray, origins: ndarray, weights: ndarray
) -> None:
    """Drop the padding: state s gets the arcs from bounds[s] to bounds[s + 1]."""
    count = 0
    for s in range(len(bounds) - 1):
        for k in range(len(sources)):
            if sources[k, s] >= 0:
                origins[count], weights[count] = sources[k, s], arcs[k, s]
                count += 1
        bounds[s + 1] = count


@inner
def _reach(
    bounds: ndarray, origins: ndarray, starts: ndarray, ends: ndarray, since: ndarray, left: ndarray
) -> None:
    """The first frame that can reach each state, and the fewest frames that must follow it."""
    for s in range(len(since)):
        since[s] = 0 if starts[s] else 2**30
        for a in range(bounds[s], bounds[s + 1]):
            since[s] = min(since[s], since[origins[a]] + 1)
        left[s] = 0 if ends[s] else 2**30
    for s in range(len(since) - 1, -1, -1):
        for a in range(bounds[s], bounds[s + 1]):
            left[origins[a]] = min(left[origins[a]], left[s] + 1)


@inner
def _exponentiate(gaps: ndarray) -> None:
    for a in range(len(gaps)):
        gaps[a] = exp(gaps[a])


@inner
def _arrive(
    before: ndarray,
    bounds: ndarray,
    origins: ndarray,
    weights: ndarray,
    gaps: ndarray,
    arriving: ndarray,
) -> None:
    """Fill `arriving`, for states whose arcs `bounds` delimits."""
    for s in range(len(arriving)):
        peak = -1e300
        for a in range(bounds[s], bounds[s + 1]):
            peak = max(peak, before[origins[a]] + weights[a])
        for a in range(bounds[s], bounds[s + 1]):
            gaps[a] = f32(before[origins[a]] + weights[a] - peak)
        arriving[s] = peak
    _exponentiate(gaps[bounds[0] : bounds[len(arriving)]])
    for s in range(len(arriving)):
        total = f32(0)
        for a in range(bounds[s], bounds[s + 1]):
            total += gaps[a]
        arriving[s] += math.log(total)


@inner
def _forward(
    scores: ndarray,
    labels: ndarray,
    arcs: tuple[ndarray, ndarray, ndarray],
    since: ndarray,
    left: ndarray,
    gaps: ndarray,
    alpha: ndarray,
) -> None:
    (frames, states), (bounds, origins, weights) = alpha.shape, arcs
    alpha[:] = _NEVER
    for t in range(frames):
        low, high = 0, states  # The states that a whole path can visit in this frame.
        while low < high and left[low] >= frames - t:
            low += 1
        while low < high and since[high - 1] > t:
            high -= 1
        if t:
            _arrive(alpha[t - 1], bounds[low:], origins, weights, gaps, alpha[t, low:high])
        for s in range(low, high):
            arriving = alpha[t, s] if t else _NEVER if since[s] else 0.0
            alpha[t, s] = arriving + scores[t, labels[s]]


@inner
def _end(alpha: ndarray, ends: ndarray, posterior: ndarray) -> float:
    """The score of all paths, and each state's share of it in the last frame."""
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
def _credit(posterior: ndarray, labels: ndarray, of_scores: ndarray) -> None:
    for s in range(len(posterior)):
        if not posterior[s] <= _NEGLIGIBLE:  # NaN must reach the gradient.
            of_scores[labels[s]] += posterior[s]


@inner
def _split(
    posterior: ndarray,
    before: ndarray,
    sources: ndarray,
    arcs: ndarray,
    shares: ndarray,
    earlier: ndarray,
    of_arcs: ndarray,
) -> None:
    """Pass a frame's posteriors back along the arcs, making them those of the frame before."""
    earlier[:] = 0
    for s in range(len(posterior)):
        if posterior[s] > _NEGLIGIBLE:
            peak, total = _NEVER, 0.0
            for k in range(len(shares)):
                shares[k] = before[sources[k, s]] + arcs[k, s] if sources[k, s] >= 0 else _NEVER
                peak = max(peak, shares[k])
            for k in range(len(shares)):
                shares[k] = exp(f32(shares[k] - peak)) if sources[k, s] >= 0 else 0.0
                total += shares[k]
            for k in range(len(shares)):
                if shares[k]:
                    earlier[sources[k, s]] += posterior[s] * shares[k] / total
                    of_arcs[k, s] += posterior[s] * shares[k] / total
    for s in range(len(posterior)):
        posterior[s] = earlier[s]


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
    of_scores: ndarray,
    of_arcs: ndarray,
) -> None:
    for b in prange(len(scores)):
        frames, states, size = lengths[b], counts[b], sources.shape[1] * counts[b]
        totals[b] = _NEVER
        if not frames or not states:
            continue
        bounds, origins = np.zeros(states + 1, np.uint32), np.empty(size, np.uint32)
        weights, gaps = np.empty(size), np.empty(size, np.float32)
        since, left = np.empty(states, np.int64), np.empty(states, np.int64)
        alpha, posterior = np.empty((frames, states)), np.empty(states)
        _list_arcs(sources[b], arcs[b], bounds, origins, weights)
        _reach(bounds, origins, starts[b], ends[b], since, left)
        _forward(scores[b], labels[b], (bounds, origins, weights), since, left, gaps, alpha)
        totals[b] = _end(alpha[frames - 1], ends[b], posterior)
        if totals[b] == _NEVER:
            continue
        earlier, shares = np.empty(states), np.empty(sources.shape[1])
        for t in range(frames - 1, -1, -1):
            _credit(posterior, labels[b], of_scores[b, t])
            if t:
                _split(posterior, alpha[t - 1], sources[b], arcs[b], shares, earlier, of_arcs[b])
