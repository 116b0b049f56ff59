"""Compute CTC by the recursion of `cpu/ctc_paths.py`. Here label[i] is the state of label i.

One program walks an utterance's frames, and loads each frame's values a step before it needs them.
The softmax and the gradient are tiled over frames and classes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.criteria.kernels.cuda import common
from asr.criteria.kernels.cuda.common import NEVER, from_next, from_previous, log_add, sum_by_class
from asr.support.native.gpu import tiles
from asr.support.native.operators import operator


def _sweep(
    logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int, *outputs: Tensor
) -> None:
    losses, normalisers, shares = outputs
    (batch, frames, classes), longest = logits.shape, labels.shape[1]
    _normalise[tiles(frames, 16), batch](
        logits, lengths, normalisers, frames, classes, min(common.block_size(classes), 256)
    )
    inputs, size = (logits, normalisers, labels, counts, lengths), common.block_size(longest + 1)
    _forward[batch,](
        *inputs,
        shares,
        losses,
        frames,
        classes,
        longest,
        blank,
        size,
        num_warps=common.warps_for(size),
    )


@operator(_sweep)
def ctc(
    logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the losses, each frame's log-sum-exp, and the shares for the backward pass."""
    batch, frames, _ = logits.shape
    return (
        logits.new_empty(batch, dtype=torch.float32),
        logits.new_empty(batch, frames, dtype=torch.float64),
        logits.new_empty(batch, frames + 1, 2, labels.shape[1] + 1, dtype=torch.float32),
    )


def _sweep_backward(weights: Tensor, saved: list[Tensor], blank: int, gradient: Tensor) -> None:
    logits, labels, counts, lengths, losses, normalisers, shares = (x.contiguous() for x in saved)
    (batch, frames, classes), longest = logits.shape, labels.shape[1]
    size, tile = common.block_size(longest + 1), min(common.block_size(classes), 128)
    targets, posteriors = (labels, counts, lengths), shares.new_empty(batch, frames, longest)
    _backward[batch,](
        *targets, shares, posteriors, frames, longest, size, num_warps=common.warps_for(size)
    )
    sizes = frames, classes, longest, blank, tile
    _gradient[tiles(frames, 16), tiles(classes, tile), batch](
        logits, normalisers, *targets, posteriors, losses, weights, gradient, *sizes
    )


@operator(_sweep_backward)
def ctc_backward(weights: Tensor, saved: list[Tensor], blank: int) -> Tensor:
    return saved[0].new_empty(saved[0].shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.blank = inputs[4]


def _gradients(ctx: Any, weights: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return ctc_backward(weights, list(ctx.saved_tensors), ctx.blank), None, None, None, None


ctc.register_autograd(_gradients, setup_context=_save)


@triton.jit(do_not_specialize=["frames"])
def _normalise(
    logits: tl.tensor,
    lengths: tl.tensor,
    normalisers: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    tile: tl.constexpr,
) -> None:
    b, t = tl.program_id(1).to(tl.int64), tl.program_id(0) * 16 + tl.arange(0, 16)
    active = t < tl.load(lengths + b)
    rows = logits + (b * frames + t[:, None]) * classes
    peak = tl.full((16,), -3e38, tl.float32)
    mass = tl.zeros((16,), tl.float64)
    for first in range(0, classes, tile):
        c = first + tl.arange(0, tile)[None, :]
        x = tl.load(rows + c, active[:, None] & (c < classes), NEVER).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x, 1))
        mass *= tl.exp(peak - higher).to(tl.float64)
        mass += tl.sum(tl.exp(x - higher[:, None]).to(tl.float64), 1)
        peak = higher
    result = peak.to(tl.float64) + tl.log(tl.where(active, mass, 1.0))
    tl.store(normalisers + b * frames + t, result, active)


@triton.jit
def _repeats(labels: tl.tensor, i: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(labels + i, i < count, -1) == tl.load(labels + i - 1, (i > 0) & (i < count), -2)


@triton.jit(do_not_specialize=["frames", "longest", "blank_class"])
def _forward(
    logits: tl.tensor,
    normalisers: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    shares: tl.tensor,
    losses: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    longest: tl.tensor,
    blank_class: tl.tensor,
    size: tl.constexpr,
) -> None:
    b, i = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    count, length = tl.load(counts + b), tl.load(lengths + b)
    target = tl.load(labels + b * longest + i, i < count, 0)
    repeats = _repeats(labels + b * longest, i, count)
    row, width = logits + b * frames * classes, longest + 1
    shares += b * (frames + 1) * 2 * width + i

    blank = tl.where(i == 0, 0.0, NEVER).to(tl.float64)
    label = tl.full((size,), NEVER, tl.float64)
    x_label = tl.load(row + target, (i < count) & (length > 0), 0.0)
    x_blank = tl.load(row + blank_class, length > 0, 0.0)
    for t in range(length):
        row += classes
        next_label = tl.load(row + target, (i < count) & (t + 1 < length), 0.0)
        next_blank = tl.load(row + blank_class, t + 1 < length, 0.0)
        ready, merge_share = log_add(blank, from_previous(label, i, NEVER))
        label, enter_share = log_add(label, tl.where(repeats, blank, ready))
        label += x_label.to(tl.float32).to(tl.float64)
        blank = ready + x_blank.to(tl.float32).to(tl.float64)
        tl.store(shares, merge_share, i <= count)
        tl.store(shares + width, enter_share, i < count)
        shares += 2 * width
        x_label, x_blank = next_label, next_blank
    ending, last_share = log_add(blank, from_previous(label, i, NEVER))
    tl.store(shares, last_share, i <= count)

    normaliser = tl.zeros((size,), tl.float64)
    for first in range(0, length, size):
        normaliser += tl.load(normalisers + b * frames + first + i, first + i < length, 0.0)
    loss = tl.sum(normaliser, 0) - tl.sum(tl.where(i == count, ending, 0.0), 0)
    tl.store(losses + b, loss.to(tl.float32))


@triton.jit(do_not_specialize=["frames", "longest"])
def _backward(
    labels: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    shares: tl.tensor,
    posteriors: tl.tensor,
    frames: tl.tensor,
    longest: tl.tensor,
    size: tl.constexpr,
) -> None:
    b, i = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    count, length = tl.load(counts + b), tl.load(lengths + b)
    repeats, width = _repeats(labels + b * longest, i, count), longest + 1
    shares += (b * (frames + 1) + length) * 2 * width + i

    ready = tl.where(i == count, 1.0, 0.0)
    blank, label = tl.zeros((size,), tl.float32), tl.zeros((size,), tl.float32)
    merge_share = tl.load(shares, i <= count, 0.0)
    enter_share = tl.load(shares - width, (i < count) & (length > 0), 0.0)
    for step in range(length):
        t = length - 1 - step
        shares -= 2 * width
        next_merge = tl.load(shares, i <= count, 0.0)
        next_enter = tl.load(shares - width, (i < count) & (t > 0), 0.0)
        merged = ready * merge_share
        label += from_next(merged, i, size)
        blank += ready - merged
        tl.store(posteriors + (b * frames + t) * longest + i, label, i < count)
        entered = label * enter_share
        label -= entered
        ready = blank + tl.where(repeats, 0.0, entered)
        blank = tl.where(repeats, entered, 0.0)
        merge_share, enter_share = next_merge, next_enter


@triton.jit(do_not_specialize=["frames", "longest", "blank_class"])
def _gradient(
    logits: tl.tensor,
    normalisers: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    posteriors: tl.tensor,
    losses: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    longest: tl.tensor,
    blank_class: tl.tensor,
    tile: tl.constexpr,
) -> None:
    b, t = tl.program_id(2).to(tl.int64), tl.program_id(0) * 16 + tl.arange(0, 16)
    c = tl.program_id(1) * tile + tl.arange(0, tile)
    count = tl.load(counts + b)
    active = t < tl.where(tl.load(losses + b) == -NEVER, 0, tl.load(lengths + b))
    posteriors += b * frames * longest
    occupancy = sum_by_class(posteriors, longest, labels + b * longest, count, t, active, c)
    # Each frame is in some state, so the blanks have what the labels leave.
    in_labels = tl.zeros((16,), tl.float32)
    for first in range(0, count, 32):
        i = first + tl.arange(0, 32)[None, :]
        inside = active[:, None] & (i < count)
        in_labels += tl.sum(tl.load(posteriors + t[:, None] * longest + i, inside, 0.0), 1)
    occupancy += tl.where(c[None, :] == blank_class, 1 - in_labels[:, None], 0.0)

    offsets = (b * frames + t[:, None]) * classes + c[None, :]
    x = tl.load(logits + offsets, active[:, None] & (c < classes)[None, :], NEVER).to(tl.float32)
    normaliser = tl.load(normalisers + b * frames + t, active, 0.0)
    softmax = tl.exp((x.to(tl.float64) - normaliser[:, None]).to(tl.float32))
    result = tl.where(active[:, None], (softmax - occupancy) * tl.load(weights + b), 0.0)
    tl.store(gradient + offsets, result, (t < frames)[:, None] & (c < classes)[None, :])
