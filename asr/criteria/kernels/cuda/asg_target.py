"""Sum over the paths that spell ASG's target, by the recursion of `cpu/asg_target.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.criteria.kernels.asg_parts import TargetPaths
from asr.criteria.kernels.cuda import common
from asr.criteria.kernels.cuda.common import NEVER, from_next, from_previous, log_add, sum_by_class
from asr.support.native.gpu import tiles
from asr.support.native.operators import operator


def sum_target(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> TargetPaths:
    return TargetPaths(*asg_target(emissions, transitions, labels, counts, lengths))


def _sweep(*tensors: Tensor) -> None:
    emissions, transitions, labels, counts, lengths, score, occupancy, stays = tensors
    (batch, frames, classes), longest = emissions.shape, labels.shape[1]
    size, tile = common.block_size(longest), min(common.block_size(classes), 128)
    shares, posteriors = (transitions.new_empty(batch, frames, longest) for _ in range(2))
    warps = common.warps_for(size)
    _forward[batch,](*tensors[:5], shares, score, frames, classes, longest, size, num_warps=warps)
    _backward[batch,](
        counts, lengths, shares, posteriors, stays, frames, longest, size, num_warps=warps
    )
    _occupancy[tiles(frames, 16), tiles(classes, tile), batch](
        labels, counts, lengths, posteriors, occupancy, frames, classes, longest, tile
    )


@operator(_sweep)
def asg_target(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    score = transitions.new_empty(lengths.shape, dtype=torch.float64)
    return score, transitions.new_empty(emissions.shape), transitions.new_empty(labels.shape)


@triton.jit(do_not_specialize=["transitions", "frames", "longest"])
def _forward(
    emissions: tl.tensor,
    transitions: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    shares: tl.tensor,
    scores: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    longest: tl.tensor,
    size: tl.constexpr,
) -> None:
    b, s = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    count, length = tl.load(counts + b), tl.load(lengths + b)
    target = tl.load(labels + b * longest + s, s < count, 0)
    previous = tl.load(labels + b * longest + s - 1, (s > 0) & (s < count), 0)
    stay = tl.load(transitions + (1 + target) * classes + target).to(tl.float64)
    entry = tl.where(s == 0, target, (1 + target) * classes + previous)
    enter = tl.load(transitions + entry).to(tl.float64)

    row = emissions + b * frames * classes
    alpha = tl.full((size,), NEVER, tl.float64)
    x = tl.load(row + target, (s < count) & (length > 0), 0.0)
    for t in range(length):
        row += classes
        next_x = tl.load(row + target, (s < count) & (t + 1 < length), 0.0)
        before = from_previous(alpha, s, tl.where(t == 0, 0.0, NEVER))
        alpha, share = log_add(alpha + stay, before + enter)
        alpha += x.to(tl.float32).to(tl.float64)
        tl.store(shares + (b * frames + t) * longest + s, share, s < count)
        x = next_x
    score = tl.sum(tl.where(s == count - 1, alpha, 0.0), 0)
    tl.store(scores + b, tl.where((count == 0) & (length > 0), NEVER, score))


@triton.jit(do_not_specialize=["frames", "longest"])
def _backward(
    counts: tl.tensor,
    lengths: tl.tensor,
    shares: tl.tensor,
    posteriors: tl.tensor,
    stays: tl.tensor,
    frames: tl.tensor,
    longest: tl.tensor,
    size: tl.constexpr,
) -> None:
    b, s = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    count, length = tl.load(counts + b), tl.load(lengths + b)
    offsets = (b * frames + length - 1) * longest + s
    posterior = tl.where(s == count - 1, 1.0, 0.0)
    stayed = tl.zeros((size,), tl.float64)
    share = tl.load(shares + offsets, (s < count) & (length > 0), 0.0)
    for step in range(length):
        next_share = tl.load(shares + offsets - longest, (s < count) & (step + 1 < length), 0.0)
        tl.store(posteriors + offsets, posterior, s < count)
        entered = posterior * share
        posterior -= entered
        stayed += posterior.to(tl.float64)
        posterior += from_next(entered, s, size)
        offsets -= longest
        share = next_share
    tl.store(stays + b * longest + s, stayed.to(tl.float32), s < longest)


@triton.jit(do_not_specialize=["frames", "longest"])
def _occupancy(
    labels: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    posteriors: tl.tensor,
    occupancy: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    longest: tl.tensor,
    tile: tl.constexpr,
) -> None:
    b, t = tl.program_id(2).to(tl.int64), tl.program_id(0) * 16 + tl.arange(0, 16)
    c = tl.program_id(1) * tile + tl.arange(0, tile)
    posteriors += b * frames * longest
    active = t < tl.load(lengths + b)
    total = sum_by_class(
        posteriors, longest, labels + b * longest, tl.load(counts + b), t, active, c
    )
    inside = (t < frames)[:, None] & (c < classes)[None, :]
    tl.store(occupancy + (b * frames + t[:, None]) * classes + c[None, :], total, inside)
