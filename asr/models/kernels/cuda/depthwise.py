"""A 3 x 3 convolution of [batch, frames, height, channels] that keeps its channels apart.

The input may also have one channel, which all outputs then read. A tile has some positions, counted
through the whole batch, with all their channels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.models.kernels.cuda.common import kernel, read, read_vector
from asr.support.native.gpu import power_of_two, tiles

_TILE_SIZE = 2048
_SHARES = 512  # The weight's gradient is summed in this many parts.


def _geometry(hidden: Tensor, output: Tensor, *steps: int) -> tuple[int, ...]:
    """Return the kernels' last arguments. `steps` are both strides and the padding in time."""
    columns = power_of_two(output.shape[3])
    tile = max(_TILE_SIZE // columns, 1), columns
    return len(hidden), *hidden.shape[1:], *output.shape[1:], *steps, *tile


def _num_tiles(tensor: Tensor, geometry: tuple[int, ...]) -> int:
    return tiles(tensor.shape[:3].numel(), geometry[-2])


def convolve(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    time_stride: int,
    stride: int,
    padding: int,
    _dtype: torch.dtype,
    output: Tensor,
) -> None:
    geometry = _geometry(hidden, output, time_stride, stride, padding)
    by_tap = weight.permute(1, 2, 0).contiguous()
    _forward[_num_tiles(output, geometry),](hidden, by_tap, bias, output, *geometry)


def input_gradient(
    gradient: Tensor,
    hidden: Tensor,
    weight: Tensor,
    time_stride: int,
    stride: int,
    padding: int,
    grad_hidden: Tensor,
) -> None:
    geometry = _geometry(hidden, gradient, time_stride, stride, padding)
    by_tap = weight.permute(1, 2, 0).contiguous()
    _backward[_num_tiles(hidden, geometry),](gradient, by_tap, grad_hidden, *geometry)


def parameter_gradients(
    gradient: Tensor, hidden: Tensor, time_stride: int, stride: int, padding: int, sums: Tensor
) -> None:
    geometry = _geometry(hidden, gradient, time_stride, stride, padding)
    shares = sums.new_empty(min(_num_tiles(gradient, geometry), _SHARES), *sums.shape)
    _sums[3, len(shares)](gradient, hidden, shares, *geometry)
    torch.sum(shares, 0, out=sums)


@triton.jit
def _place(
    positions: tl.tensor, frames: tl.tensor, height: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each position's utterance, frame and bin."""
    return positions // height // frames, positions // height % frames, positions % height


@triton.jit
def _gather(
    tensor: tl.tensor,
    b: tl.tensor,
    t: tl.tensor,
    h: tl.tensor,
    wanted: tl.tensor,
    frames: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """Read the channels of these positions, with zeros beyond the tensor's edges."""
    inside = wanted & (t >= 0) & (t < frames) & (h >= 0) & (h < height)
    pointers = tensor + ((b * frames + t) * height + h).to(tl.int64) * width
    if width == 1:
        return read(pointers, inside)[:, None]
    else:
        c = tl.arange(0, columns)[None, :]
        return read(pointers[:, None] + c, inside[:, None] & (c < width))


@kernel
def _forward(
    hidden: tl.tensor,
    by_tap: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    out_frames: tl.tensor,
    out_height: tl.constexpr,
    channels: tl.constexpr,
    time_stride: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    positions, c = tl.program_id(0) * rows + tl.arange(0, rows), tl.arange(0, columns)
    b, t, h = _place(positions, out_frames, out_height)
    total = tl.zeros((rows, columns), tl.float32) + read_vector(bias, c, channels)
    for tap in tl.static_range(9):
        at_t, at_h = t * time_stride + tap // 3 - padding, h * stride + tap % 3 - 1
        values = _gather(hidden, b, at_t, at_h, b < batch, frames, height, width, columns)
        total += values * read_vector(by_tap + tap * channels, c, channels)
    pointers = output + positions.to(tl.int64)[:, None] * channels + c[None, :]
    inside = (b < batch)[:, None] & (c < channels)[None, :]
    tl.store(pointers, total.to(output.dtype.element_ty), inside)


@kernel
def _backward(
    gradient: tl.tensor,
    by_tap: tl.tensor,
    grad_hidden: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    out_frames: tl.tensor,
    out_height: tl.constexpr,
    channels: tl.constexpr,
    time_stride: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Each input position sums over the outputs that read it, which are at most one a stride."""
    positions, c = tl.program_id(0) * rows + tl.arange(0, rows), tl.arange(0, columns)
    b, t, h = _place(positions, frames, height)
    total = tl.zeros((rows, columns), tl.float32)
    for back in tl.static_range((2 + time_stride) // time_stride):
        for down in tl.static_range((2 + stride) // stride):
            i = (t + padding) % time_stride + back * time_stride
            j = (h + 1) % stride + down * stride
            at_t, at_h = (t + padding) // time_stride - back, (h + 1) // stride - down
            reads = (b < batch) & (i < 3) & (j < 3)
            total += _gather(
                gradient, b, at_t, at_h, reads, out_frames, out_height, channels, columns
            ) * _gather(by_tap, 0, i, j, reads, 3, 3, channels, columns)
    pointers = grad_hidden + positions.to(tl.int64) * width
    if width == 1:
        total = tl.sum(tl.where((c < channels)[None, :], total, 0.0), 1)
        tl.store(pointers, total.to(grad_hidden.dtype.element_ty), b < batch)
    else:
        inside = (b < batch)[:, None] & (c < width)[None, :]
        tl.store(pointers[:, None] + c[None, :], total.to(grad_hidden.dtype.element_ty), inside)


@kernel
def _sums(
    gradient: tl.tensor,
    hidden: tl.tensor,
    shares: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    out_frames: tl.tensor,
    out_height: tl.constexpr,
    channels: tl.constexpr,
    time_stride: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Sum one share's gradients of the three taps of one frame, and that of the bias after them."""
    i, share, c = tl.program_id(0), tl.program_id(1), tl.arange(0, columns)
    below = tl.zeros((rows, columns), tl.float32)
    level, above, of_bias = below, below, below
    for start in range(share * rows, batch * out_frames * out_height, tl.num_programs(1) * rows):
        b, t, h = _place(start + tl.arange(0, rows), out_frames, out_height)
        live = b < batch
        values = _gather(gradient, b, t, h, live, out_frames, out_height, channels, columns)
        t, h = t * time_stride + i - padding, h * stride
        below += values * _gather(hidden, b, t, h - 1, live, frames, height, width, columns)
        level += values * _gather(hidden, b, t, h, live, frames, height, width, columns)
        above += values * _gather(hidden, b, t, h + 1, live, frames, height, width, columns)
        of_bias += values
    shares += share * 10 * channels + c
    tl.store(shares + 3 * i * channels, tl.sum(below, 0), c < channels)
    tl.store(shares + (3 * i + 1) * channels, tl.sum(level, 0), c < channels)
    tl.store(shares + (3 * i + 2) * channels, tl.sum(above, 0), c < channels)
    tl.store(shares + 9 * channels, tl.sum(of_bias, 0), (c < channels) & (i == 0))
