"""A gated linear unit, then a depthwise convolution over time.

    gated[t] = value[t] * sigmoid(gate[t])
    out[t]   = sum over k of weight[k] * gated[t + k - taps // 2]

The gate has a kernel of its own, or each tap would compute the sigmoid again. The backward pass is
one kernel, in which each shifted tile of the gradient serves the input's gradient and one tap's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.models.kernels.cuda.common import kernel, read, read_vector, tile_of

_ROWS, _COLUMNS = tl.constexpr(64), tl.constexpr(64)


def gated_convolution(
    hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor, out: Tensor
) -> None:
    gated, grid = torch.empty_like(out), _grid(out)
    _gate[grid](hidden, bias, gated, lengths, *out.shape[1:], num_warps=8)
    _convolve[grid](gated, weight, out, lengths, *out.shape[1:], weight.shape[1], num_warps=8)


def gated_convolution_backward(
    gradient: Tensor,
    hidden: Tensor,
    bias: Tensor,
    weight: Tensor,
    lengths: Tensor,
    of_hidden: Tensor,
    sums: Tensor,
) -> None:
    grid, sizes = _grid(gradient), (*gradient.shape[1:], weight.shape[1])
    partial = sums.new_empty(grid[2] * grid[0], len(sums))
    _backward[grid](
        gradient, hidden, bias, weight, of_hidden, partial, lengths, *sizes, num_warps=8
    )
    torch.sum(partial, 0, out=sums)


def _grid(out: Tensor) -> tuple[int, int, int]:
    batch, frames, width = out.shape
    return triton.cdiv(frames, _ROWS.value), triton.cdiv(width, _COLUMNS.value), batch


@triton.jit
def _place() -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    t = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    return tl.program_id(2), t, tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)


@triton.jit
def _halves(
    pointers: tl.tensor, bias: tl.tensor, c: tl.tensor, is_audio: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The values, which are zero in the padding, and the sigmoids of their gates."""
    value = read(pointers, is_audio) + read_vector(bias, c, width)
    gate = read(pointers + width, is_audio) + read_vector(bias + width, c, width)
    return tl.where(is_audio, value, 0.0), tl.sigmoid(gate)


@triton.jit
def _shifted(
    pointers: tl.tensor, t: tl.tensor, c: tl.tensor, by: tl.tensor, end: tl.tensor, width: tl.tensor
) -> tl.tensor:
    wanted = ((t + by >= 0) & (t + by < end))[:, None] & (c < width)[None, :]
    return read(pointers + by * width, wanted)


@kernel
def _gate(
    hidden: tl.tensor,
    bias: tl.tensor,
    gated: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
) -> None:
    b, t, c = _place()
    offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
    wide = (b.to(tl.int64) * frames + t[:, None]) * 2 * width + c[None, :]
    value, gate = _halves(hidden + wide, bias, c, is_audio, width)
    tl.store(gated + offsets, value * gate, inside)


@kernel
def _convolve(
    gated: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    taps: tl.constexpr,
) -> None:
    b, t, c = _place()
    offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
    mixed = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for k in range(taps):
        tap = read(weight + c * taps + k, c < width)[None, :]
        mixed += tap * _shifted(gated + offsets, t, c, k - taps // 2, frames, width)
    tl.store(out + offsets, tl.where(is_audio, mixed, 0.0), inside)


@kernel
def _backward(
    gradient: tl.tensor,
    hidden: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    of_hidden: tl.tensor,
    partial: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    taps: tl.constexpr,
) -> None:
    b, t, c = _place()
    offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
    wide = (b.to(tl.int64) * frames + t[:, None]) * 2 * width + c[None, :]
    length = tl.minimum(tl.load(lengths + b).to(tl.int32), frames)
    value, gate = _halves(hidden + wide, bias, c, is_audio, width)
    gated = value * gate
    partial += (b.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (2 + taps) * width

    of_gated = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for k in range(taps):
        g = _shifted(gradient + offsets, t, c, taps // 2 - k, length, width)
        of_gated += read(weight + c * taps + k, c < width)[None, :] * g
        tl.store(partial + 2 * width + c * taps + k, tl.sum(g * gated, 0), c < width)
    of_value = tl.where(is_audio, of_gated * gate, 0.0)
    of_gate = of_value * value * (1 - gate)
    tl.store(of_hidden + wide, of_value, inside)
    tl.store(of_hidden + wide + width, of_gate, inside)
    tl.store(partial + c, tl.sum(of_value, 0), c < width)
    tl.store(partial + width + c, tl.sum(of_gate, 0), c < width)
