"""Split a projection into queries, keys and values, and rotate the first two by position.

    (first, second) -> (first * cos - second * sin, second * cos + first * sin)

`first` and `second` are the halves of a head. The gradient rotates the other way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.models.kernels.cuda.common import kernel, read, read_vector, tile_of
from asr.support.native.gpu import power_of_two, tiles

_ROWS = tl.constexpr(64)


def rotary(
    hidden: Tensor,
    bias: Tensor,
    angles: Tensor,
    lengths: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    grid, sizes = _layout(query, angles)
    _forward[grid](hidden, bias, angles, query, key, value, lengths, *sizes)


def rotary_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    angles: Tensor,
    lengths: Tensor,
    grad_hidden: Tensor,
    sums: Tensor,
) -> None:
    grid, sizes = _layout(grad_query, angles)
    partial = sums.new_empty(grid[2] * grid[0], *sums.shape)
    _backward[grid](grad_query, grad_key, grad_value, angles, grad_hidden, partial, lengths, *sizes)
    torch.sum(partial, 0, out=sums)


def _layout(query: Tensor, angles: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the grid and the sizes. A program takes some frames of one head."""
    (batch, frames, width), half = query.shape, angles.shape[1] // 2
    grid = tiles(frames, _ROWS.value), width // (2 * half), batch
    return grid, (frames, width, half, power_of_two(half))


@triton.jit
def _tile(
    angles: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    half: tl.constexpr,
    columns: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a half head's channels, offsets in a third and in all of `hidden`, masks, cos, sin."""
    b, t = tl.program_id(2), tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    i = tl.arange(0, columns)
    c = tl.program_id(1) * 2 * half + i
    offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
    inside, is_audio = inside & (i < half)[None, :], is_audio & (i < half)[None, :]
    wide = (b.to(tl.int64) * frames + t[:, None]) * 3 * width + c[None, :]
    cosines = angles + t[:, None] * 2 * half + i[None, :]
    cos, sin = read(cosines, is_audio), read(cosines + half, is_audio)
    return c, offsets, wide, inside, is_audio, cos, sin


@kernel
def _forward(
    hidden: tl.tensor,
    bias: tl.tensor,
    angles: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    half: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    c, offsets, wide, inside, is_audio, cos, sin = _tile(
        angles, lengths, frames, width, half, columns
    )
    for third in tl.static_range(3):
        source, shift = hidden + wide + third * width, bias + third * width
        first = read(source, is_audio) + read_vector(shift, c, width)
        second = read(source + half, is_audio) + read_vector(shift, c + half, width)
        if third < 2:
            first, second = first * cos - second * sin, second * cos + first * sin
        out = (query if third == 0 else key if third == 1 else value) + offsets
        tl.store(out, tl.where(is_audio, first, 0.0), inside)
        tl.store(out + half, tl.where(is_audio, second, 0.0), inside)


@kernel
def _backward(
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    angles: tl.tensor,
    grad_hidden: tl.tensor,
    partial: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    half: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    c, offsets, wide, inside, is_audio, cos, sin = _tile(
        angles, lengths, frames, width, half, columns
    )
    partial += (tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * 3 * width
    in_half = tl.arange(0, columns) < half
    for third in tl.static_range(3):
        source = (grad_query if third == 0 else grad_key if third == 1 else grad_value) + offsets
        first, second = read(source, is_audio), read(source + half, is_audio)
        if third < 2:
            first, second = first * cos + second * sin, second * cos - first * sin
        tl.store(grad_hidden + wide + third * width, first, inside)
        tl.store(grad_hidden + wide + third * width + half, second, inside)
        tl.store(partial + third * width + c, tl.sum(first, 0), in_half)
        tl.store(partial + third * width + c + half, tl.sum(second, 0), in_half)
