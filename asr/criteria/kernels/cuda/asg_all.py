"""Compute ASG's sum over all paths where the transitions fit one program's registers.

    alpha[t, i] = x[t, i] + logsumexp over j of (alpha[t - 1, j] + move[i, j]) - peak[t]

Each frame's peak is summed in float64, so that alpha stays near zero where it matters. Going back,
a class's posterior splits among its origins by their shares of that sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.criteria.kernels.asg_parts import AllPaths
from asr.criteria.kernels.cuda.common import FLOOR, NEVER, block_size, load_moves, subtract_peak
from asr.support.native.operators import operator

MAX_CLASSES = 128


def sum_all(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> AllPaths:
    score, occupancy, moves = asg_all(emissions, transitions, lengths)
    return AllPaths(score, occupancy, lambda weights: (moves * weights[:, None, None]).sum(0))


def _sweep(emissions: Tensor, transitions: Tensor, lengths: Tensor, *outputs: Tensor) -> None:
    score, occupancy, moves = outputs
    batch, frames, classes = emissions.shape
    size, alphas = block_size(classes), torch.empty_like(occupancy)
    sizes, warps = (frames, classes, size), {32: 4, 64: 8, 128: 16}[size]
    _forward[batch,](emissions, transitions, lengths, alphas, score, *sizes, num_warps=warps)
    _backward[batch,](
        transitions, lengths, alphas, occupancy.zero_(), moves, *sizes, num_warps=warps
    )


@operator(_sweep)
def asg_all(
    emissions: Tensor, transitions: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, classes = emissions.shape
    score = transitions.new_empty(batch, dtype=torch.float64)
    occupancy = transitions.new_empty(emissions.shape)
    return score, occupancy, transitions.new_empty(batch, classes, classes)


@triton.jit(do_not_specialize=["transitions", "frames"])
def _forward(
    emissions: tl.tensor,
    transitions: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    scores: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    size: tl.constexpr,
) -> None:
    b, i = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    length, moves = tl.load(lengths + b), load_moves(transitions, i, i, classes)
    offsets = b * frames * classes + i

    arriving = tl.load(transitions + i, i < classes, NEVER)
    alpha = tl.where(i == 0, 0.0, NEVER)
    total = tl.zeros((), tl.float64)
    x = tl.load(emissions + offsets, (i < classes) & (length > 0), NEVER)
    for t in range(length):
        next_x = tl.load(emissions + offsets + classes, (i < classes) & (t + 1 < length), NEVER)
        # The frame's peak is subtracted first, or a large one would round the arrivals away.
        relative, frame_peak = subtract_peak(x.to(tl.float32))
        alpha, peak = subtract_peak(arriving + relative)
        total += frame_peak + peak
        tl.store(alphas + offsets, alpha, i < classes)
        paths = alpha[None, :] + moves
        best = tl.max(paths, 1)
        arriving = best + tl.log(tl.sum(tl.exp(paths - best[:, None]), 1))
        offsets += classes
        x = next_x
    tl.store(scores + b, total + tl.log(tl.sum(tl.exp(alpha), 0).to(tl.float64)))


@triton.jit(do_not_specialize=["transitions", "frames"])
def _backward(
    transitions: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    occupancy: tl.tensor,
    expected_moves: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    size: tl.constexpr,
) -> None:
    b, i = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    length, moves = tl.load(lengths + b), load_moves(transitions, i, i, classes)
    offsets = (b * frames + length - 1) * classes + i

    posterior = tl.exp(tl.load(alphas + offsets, (i < classes) & (length > 0), FLOOR))
    posterior /= tl.maximum(tl.sum(posterior, 0), 1.0)
    tl.store(occupancy + offsets, posterior, (i < classes) & (length > 0))
    expected = tl.zeros((size, size), tl.float32)
    alpha = tl.load(alphas + offsets - classes, (i < classes) & (length > 1), FLOOR)
    for step in range(1, length):
        offsets -= classes
        next_alpha = tl.load(alphas + offsets - classes, (i < classes) & (step + 1 < length), FLOOR)
        paths = alpha[None, :] + moves
        weights = tl.exp(paths - tl.max(paths, 1)[:, None])
        pairs = weights * (posterior / tl.sum(weights, 1))[:, None]
        expected += pairs
        posterior = tl.sum(pairs, 0)
        tl.store(occupancy + offsets, posterior, i < classes)
        alpha = next_alpha
    inside = (i < classes)[:, None] & (i < classes)[None, :]
    tl.store(expected_moves + (b * classes + i[:, None]) * classes + i[None, :], expected, inside)
