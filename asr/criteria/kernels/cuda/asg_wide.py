"""Compute ASG's sum over all paths for any alphabet size, by the recursion of `asg_all.py`.

A program walks one utterance, and reads the transitions from the cache at each frame, some rows at
a time. Its threads pass a frame's results to each other through memory. With arriving[t, i] the
log-sum-exp that alpha[t, i] starts from, the move from j to i at frame t has the posterior

    occupancy[t, i] * exp(alpha[t - 1, j] + move[i, j] - arriving[t, i])
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.criteria.kernels.asg_parts import AllPaths
from asr.criteria.kernels.cuda.common import FLOOR, NEVER, block_size, load_moves, subtract_peak
from asr.support.native.gpu import tiles
from asr.support.native.operators import operator

_TILE = tl.constexpr(32)


def sum_all(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> AllPaths:
    score, occupancy, alphas, arriving = asg_wide(emissions, transitions, lengths)
    saved = transitions, lengths, occupancy.clone(), alphas, arriving
    return AllPaths(score, occupancy, functools.partial(asg_wide_moves, *saved))


def _sweep(emissions: Tensor, transitions: Tensor, lengths: Tensor, *outputs: Tensor) -> None:
    score, occupancy, alphas, arriving = outputs
    batch, frames, classes = emissions.shape
    size = block_size(classes)
    sizes = frames, classes, size, max(8192 // size, 1)
    # With one stage, the compiler does not move a load ahead of the barrier that guards it.
    options = {"num_warps": 16, "num_stages": 1}
    _forward[batch,](emissions, transitions, lengths, alphas, arriving, score, *sizes, **options)
    _backward[batch,](transitions, lengths, alphas, arriving, occupancy.zero_(), *sizes, **options)


@operator(_sweep)
def asg_wide(
    emissions: Tensor, transitions: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    occupancy, alphas, arriving = (transitions.new_empty(emissions.shape) for _ in range(3))
    return transitions.new_empty(lengths.shape, dtype=torch.float64), occupancy, alphas, arriving


def _sweep_moves(transitions: Tensor, lengths: Tensor, occupancy: Tensor, *rest: Tensor) -> None:
    side = tiles(occupancy.shape[2], _TILE.value)
    _count_moves[side, side](transitions, lengths, occupancy, *rest, *occupancy.shape)


@operator(_sweep_moves)
def asg_wide_moves(
    transitions: Tensor,
    lengths: Tensor,
    occupancy: Tensor,
    alphas: Tensor,
    arriving: Tensor,
    weights: Tensor,
) -> Tensor:
    return transitions.new_empty(transitions.shape[1], transitions.shape[1])


@triton.jit(do_not_specialize=["transitions", "frames"])
def _forward(
    emissions: tl.tensor,
    transitions: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    arriving: tl.tensor,
    scores: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    size: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    b, j = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    length = tl.load(lengths + b)
    arrived = tl.load(transitions + j, j < classes, NEVER)
    alpha = tl.where(j == 0, 0.0, NEVER)
    total = tl.zeros((), tl.float64)
    for t in range(length):
        row = (b * frames + t) * classes
        x = tl.load(emissions + row + j, j < classes, NEVER).to(tl.float32)
        relative, frame_peak = subtract_peak(x)
        alpha, peak = subtract_peak(arrived + relative)
        total += frame_peak + peak
        tl.store(alphas + row + j, alpha, j < classes)
        has_next = t + 1 < length
        for first in range(0, classes, rows):
            i = first + tl.arange(0, rows)
            paths = alpha[None, :] + load_moves(transitions, i, j, classes)
            best = tl.max(paths, 1)
            summed = best + tl.log(tl.sum(tl.exp(paths - best[:, None]), 1))
            tl.store(arriving + row + classes + i, summed, (i < classes) & has_next)
        tl.debug_barrier()
        arrived = tl.load(arriving + row + classes + j, (j < classes) & has_next, NEVER)
    tl.store(scores + b, total + tl.log(tl.sum(tl.exp(alpha), 0).to(tl.float64)))


@triton.jit
def _posteriors(
    alpha: tl.tensor,
    moves: tl.tensor,
    arriving: tl.tensor,
    occupancy: tl.tensor,
    is_class: tl.tensor,
) -> tl.tensor:
    """Return the posteriors of a tile of moves. The pointers are for the classes they enter."""
    shares = tl.exp(alpha[None, :] + moves - tl.load(arriving, is_class, 0.0)[:, None])
    return shares * tl.load(occupancy, is_class, 0.0)[:, None]


@triton.jit(do_not_specialize=["transitions", "frames"])
def _backward(
    transitions: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    arriving: tl.tensor,
    occupancy: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    size: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    b, j = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    length = tl.load(lengths + b)
    last, is_valid = (b * frames + length - 1) * classes + j, (j < classes) & (length > 0)
    posterior = tl.exp(tl.load(alphas + last, is_valid, FLOOR))
    tl.store(occupancy + last, posterior / tl.maximum(tl.sum(posterior, 0), 1.0), is_valid)
    for step in range(1, length):
        row = (b * frames + length - step) * classes
        tl.debug_barrier()
        alpha = tl.load(alphas + row - classes + j, j < classes, FLOOR)
        pairs = tl.zeros((rows, size), tl.float32)
        for first in range(0, classes, rows):
            i = first + tl.arange(0, rows)
            moves = load_moves(transitions, i, j, classes)
            pairs += _posteriors(alpha, moves, arriving + row + i, occupancy + row + i, i < classes)
        # Each frame's posteriors are brought back to a sum of one, so that rounding cannot drift.
        earlier = tl.sum(pairs, 0)
        tl.store(occupancy + row - classes + j, earlier / tl.sum(earlier, 0), j < classes)


@triton.jit(do_not_specialize=["transitions", "batch", "frames"])
def _count_moves(
    transitions: tl.tensor,
    lengths: tl.tensor,
    occupancy: tl.tensor,
    alphas: tl.tensor,
    arriving: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
) -> None:
    i = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    j = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    moves, total = load_moves(transitions, i, j, classes), tl.zeros((_TILE, _TILE), tl.float32)
    for b in range(batch):
        pairs = tl.zeros((_TILE, _TILE), tl.float32)
        for t in range(1, tl.load(lengths + b)):
            row = (b * frames.to(tl.int64) + t) * classes
            alpha = tl.load(alphas + row - classes + j, j < classes, FLOOR)
            pairs += _posteriors(alpha, moves, arriving + row + i, occupancy + row + i, i < classes)
        total += pairs * tl.load(weights + b)
    inside = (i < classes)[:, None] & (j < classes)[None, :]
    tl.store(counts + i[:, None] * classes + j[None, :], total, inside)
