"""Compute total = residual + scale * dropout(hidden + bias), its layer norm and optional SiLU.

A program holds whole frames in its registers. With y the normalised total, g the gradient of y, and
means over the channels:

    gradient of the total += (g - mean(g) - y * mean(g * y)) / deviation
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.models.kernels.cuda import common
from asr.models.kernels.cuda.common import kept, kernel, read, read_vector, silu_slope, tile_of
from asr.support.native.gpu import power_of_two, tiles

_SPAN = tl.constexpr(16)  # One program adds up the parameter gradients of this many frames.


def layer_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    scale: float,
    silu: bool,
    _dtype: torch.dtype,
    total: Tensor,
    normed: Tensor,
) -> None:
    batch, frames, width = hidden.shape
    inputs = hidden, bias, residual, norm_weight, norm_bias
    mask, (rows, columns, warps) = common.mask_arguments(lengths, seeds, dropout), _tile(width)
    _forward[tiles(frames, rows), batch](
        *inputs, total, normed, *mask, scale, frames, width, silu, rows, columns, num_warps=warps
    )


def layer_norm_backward(
    grad_normed: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    scale: float,
    silu: bool,
    _hidden_dtype: torch.dtype,
    has_residual: bool,
    grad_hidden: Tensor,
    grad_residual: Tensor,
    sums: Tensor,
) -> None:
    batch, frames, width = total.shape
    spans = tiles(frames, _SPAN.value)
    inputs = grad_normed, grad_total, total, norm_weight, norm_bias
    partial = sums.new_empty(batch * spans, *sums.shape)
    outputs = grad_hidden, grad_residual if has_residual else None, partial
    mask, (rows, columns, warps) = common.mask_arguments(lengths, seeds, dropout), _tile(width)
    _backward[spans, batch](
        *inputs, *outputs, *mask, scale, frames, width, silu, rows, columns, num_warps=warps
    )
    torch.sum(partial, 0, out=sums)


def _tile(width: int) -> tuple[int, int, int]:
    """Return rows, columns and warps. Small programs are the fastest at summing over channels."""
    columns = power_of_two(width)
    return min(max(512 // columns, 1), _SPAN.value), columns, min(max(columns // 256, 2), 16)


@triton.jit
def _normalise(x: tl.tensor, is_audio: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the normalised frames and their reciprocal deviations."""
    centred = tl.where(is_audio, x - tl.sum(x, 1)[:, None] / width, 0.0)
    reciprocal = 1 / tl.sqrt(tl.sum(centred * centred, 1)[:, None] / width + common.EPSILON)
    return centred * reciprocal, reciprocal


@kernel
def _forward(
    hidden: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    lengths: tl.tensor,
    seeds: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    silu: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    b, t, c = tl.program_id(1), tl.program_id(0) * rows + tl.arange(0, rows), tl.arange(0, columns)
    offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
    x = read(hidden + offsets, is_audio) + read_vector(bias, c, width)
    keep = is_audio & kept(tl.load(seeds + b), t, c, width, threshold)
    x = tl.where(keep, x * (gain * scale), 0.0)
    if residual is not None:
        x += read(residual + offsets, is_audio)
    tl.store(total + offsets, x, inside)

    y, _ = _normalise(x, is_audio, width)
    y = y * read_vector(norm_weight, c, width) + read_vector(norm_bias, c, width)
    if silu:
        y *= tl.sigmoid(y)
    tl.store(normed + offsets, tl.where(is_audio, y, 0.0), inside)


@kernel
def _backward(
    grad_normed: tl.tensor,
    grad_total: tl.tensor,
    total: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    grad_hidden: tl.tensor,
    grad_residual: tl.tensor,
    partial: tl.tensor,
    lengths: tl.tensor,
    seeds: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    silu: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    b, c = tl.program_id(1), tl.arange(0, columns)
    seed, factor = tl.load(seeds + b), read_vector(norm_weight, c, width)
    offset = read_vector(norm_bias, c, width)
    grad_bias = tl.zeros((rows, columns), tl.float32)
    grad_norm_weight = tl.zeros((rows, columns), tl.float32)
    grad_norm_bias = tl.zeros((rows, columns), tl.float32)
    for first in range(0, _SPAN, rows):
        t = tl.program_id(0) * _SPAN + first + tl.arange(0, rows)
        offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
        y, reciprocal = _normalise(read(total + offsets, is_audio), is_audio, width)
        g = read(grad_normed + offsets, is_audio)
        if silu:
            g *= silu_slope(y * factor + offset)
        grad_norm_weight += g * y
        grad_norm_bias += g
        g *= factor
        projection = (tl.sum(g, 1)[:, None] + y * tl.sum(g * y, 1)[:, None]) / width
        g = tl.where(is_audio, (g - projection) * reciprocal, 0.0)
        if grad_total is not None:
            g += read(grad_total + offsets, is_audio)
        if grad_residual is not None:
            tl.store(grad_residual + offsets, g, inside)
        g = tl.where(kept(seed, t, c, width, threshold), g * (gain * scale), 0.0)
        tl.store(grad_hidden + offsets, g, inside)
        grad_bias += g
    partial += 3 * (b.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * width + c
    tl.store(partial, tl.sum(grad_bias, 0), c < width)
    tl.store(partial + width, tl.sum(grad_norm_weight, 0), c < width)
    tl.store(partial + 2 * width, tl.sum(grad_norm_bias, 0), c < width)
