"""Compute dropout(activation(hidden + bias)). A program takes a tile of frames and channels."""

import torch
import triton.language as tl
from torch import Tensor

from asr.models.kernels.cuda import common
from asr.models.kernels.cuda.common import kept, kernel, read, read_vector, silu_slope, tile_of
from asr.support.native.gpu import tiles

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)


def activate(
    hidden: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    activation: str,
    out: Tensor,
) -> None:
    mask = common.mask_arguments(lengths, seeds, dropout)
    _forward[_grid(hidden)](hidden, bias, out, *mask, *hidden.shape[1:], activation, num_warps=2)


def activate_backward(
    gradient: Tensor,
    hidden: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    activation: str,
    grad_hidden: Tensor,
    sums: Tensor,
) -> None:
    mask, grid = common.mask_arguments(lengths, seeds, dropout), _grid(hidden)
    partial = sums.new_empty(grid[2] * grid[0], *sums.shape)
    tensors = gradient, hidden, bias, grad_hidden, partial
    _backward[grid](*tensors, *mask, *hidden.shape[1:], activation, num_warps=2)
    torch.sum(partial, 0, out=sums)


def _grid(hidden: Tensor) -> tuple[int, int, int]:
    batch, frames, width = hidden.shape
    return tiles(frames, _ROWS.value), tiles(width, _COLUMNS.value), batch


@kernel
def _forward(
    hidden: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    seeds: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    activation: tl.constexpr,
) -> None:
    b, t = tl.program_id(2), tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    c = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
    x = read(hidden + offsets, is_audio) + read_vector(bias, c, width)
    if activation == "relu":
        x = tl.where(x <= 0, 0.0, x)  # Unlike a maximum, this keeps NaN.
    if activation == "silu":
        x *= tl.sigmoid(x)
    keep = is_audio & kept(tl.load(seeds + b), t, c, width, threshold)
    tl.store(out + offsets, tl.where(keep, x * gain, 0.0), inside)


@kernel
def _backward(
    gradient: tl.tensor,
    hidden: tl.tensor,
    bias: tl.tensor,
    grad_hidden: tl.tensor,
    partial: tl.tensor,
    lengths: tl.tensor,
    seeds: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    activation: tl.constexpr,
) -> None:
    b, t = tl.program_id(2), tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    c = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
    x = read(hidden + offsets, is_audio) + read_vector(bias, c, width)
    g = read(gradient + offsets, is_audio) * gain
    if activation == "relu":
        g = tl.where(x <= 0, 0.0, g)
    if activation == "silu":
        g *= silu_slope(x)
    g = tl.where(kept(tl.load(seeds + b), t, c, width, threshold), g, 0.0)
    tl.store(grad_hidden + offsets, g, inside)
    row = b.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(partial + row * width + c, tl.sum(g, 0), c < width)
