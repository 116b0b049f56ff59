"""Apply a gated linear unit, then a depthwise convolution over time.

    gated[t] = value[t] * sigmoid(gate[t])
    out[t]   = sum over k of weight[k] * gated[t + k - taps // 2]

A thread takes one channel, and slides a window of frames along a span of them. The taps and the
window are tuples, which live in registers, so each frame is read once and no sum crosses threads.
In the backward pass, one window of the gradient gives both the input's gradient and the taps'.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.models.kernels.cuda.common import kernel, read
from asr.support.native.gpu import tiles

_SPAN, _COLUMNS = tl.constexpr(128), tl.constexpr(128)
# The window moves by this many frames. Twice as many run a tenth faster, but compile far slower.
_STRIDE = tl.constexpr(4)


def gated_convolution(
    hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor, out: Tensor
) -> None:
    _forward[_grid(out)](hidden, bias, weight, out, lengths, *out.shape[1:], weight.shape[1])


def gated_convolution_backward(
    gradient: Tensor,
    hidden: Tensor,
    bias: Tensor,
    weight: Tensor,
    lengths: Tensor,
    grad_hidden: Tensor,
    sums: Tensor,
) -> None:
    grid, sizes = _grid(gradient), (*gradient.shape[1:], weight.shape[1])
    partial = sums.new_empty(grid[2] * grid[1], *sums.shape)
    _backward[grid](gradient, hidden, bias, weight, grad_hidden, partial, lengths, *sizes)
    torch.sum(partial, 0, out=sums)


def _grid(out: Tensor) -> tuple[int, int, int]:
    batch, frames, width = out.shape
    return tiles(width, _COLUMNS.value), tiles(frames, _SPAN.value), batch


@triton.jit
def _program_span(lengths: tl.tensor, frames: tl.tensor) -> tl.tuple:
    """Return this program's utterance, its length, the span's first frame, and the channels."""
    b, c = tl.program_id(2).to(tl.int64), tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    return b, tl.minimum(tl.load(lengths + b).to(tl.int32), frames), tl.program_id(1) * _SPAN, c


@triton.jit
def _read_rows(
    pointers: tl.tensor,
    step: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    end: tl.tensor,
    in_width: tl.tensor,
) -> tl.tuple:
    """Read `count` rows that lie `step` apart, with zeros before row 0 and from row `end` on."""
    rows: tl.tuple = ()
    for i in tl.static_range(count):
        inside = in_width & (first + i >= 0) & (first + i < end)
        rows += (read(pointers + (first + i) * step, inside),)
    return rows


@triton.jit
def _gate(
    hidden: tl.tensor,
    biases: tl.tuple,
    width: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    length: tl.tensor,
    in_width: tl.tensor,
) -> tuple[tl.tuple, tl.tuple]:
    """Return value * sigmoid(gate), zero in the padding, and the sigmoid, for `count` frames."""
    values = _read_rows(hidden, 2 * width, first, count, length, in_width)
    gates = _read_rows(hidden + width, 2 * width, first, count, length, in_width)
    gated: tl.tuple = ()
    sigmoids: tl.tuple = ()
    for i in tl.static_range(count):
        sigmoids += (tl.sigmoid(gates[i] + biases[1]),)
        is_audio = (first + i >= 0) & (first + i < length)
        gated += (tl.where(is_audio, (values[i] + biases[0]) * sigmoids[i], 0.0),)
    return gated, sigmoids


@kernel
def _forward(
    hidden: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    taps: tl.constexpr,
) -> None:
    b, length, start, c = _program_span(lengths, frames)
    in_width = c < width
    hidden += b * frames * 2 * width + c
    out += b * frames * width + c
    biases = _read_rows(bias + c, width, 0, 2, 2, in_width)
    weights = _read_rows(weight + c * taps, 1, 0, taps, taps, in_width)

    earlier = _gate(hidden, biases, width, start - taps // 2, taps - 1, length, in_width)[0]
    for t in range(start, tl.minimum(start + _SPAN, frames), _STRIDE):
        later = _gate(hidden, biases, width, t + taps // 2, _STRIDE, length, in_width)[0]
        window = earlier + later
        for i in tl.static_range(_STRIDE):
            mixed = tl.zeros((_COLUMNS,), tl.float32)
            for k in tl.static_range(taps):
                mixed += weights[k] * window[i + k]
            mixed = tl.where(t + i < length, mixed, 0.0)
            tl.store(out + (t + i) * width, mixed, in_width & (t + i < frames))
        earlier = window[_STRIDE:]


@kernel
def _backward(
    gradient: tl.tensor,
    hidden: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    grad_hidden: tl.tensor,
    partial: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    taps: tl.constexpr,
) -> None:
    b, length, start, c = _program_span(lengths, frames)
    in_width = c < width
    gradient += b * frames * width + c
    hidden += b * frames * 2 * width + c
    grad_hidden += b * frames * 2 * width + c
    biases = _read_rows(bias + c, width, 0, 2, 2, in_width)
    weights = _read_rows(weight + c * taps, 1, 0, taps, taps, in_width)

    zeros = tl.zeros((_COLUMNS,), tl.float32)
    grad_value_bias, grad_gate_bias = zeros, zeros
    grad_weights: tl.tuple = ()
    for _ in tl.static_range(taps):
        grad_weights += (zeros,)
    earlier = _read_rows(gradient, width, start - taps // 2, taps - 1, length, in_width)
    for t in range(start, tl.minimum(start + _SPAN, frames), _STRIDE):
        window = earlier + _read_rows(gradient, width, t + taps // 2, _STRIDE, length, in_width)
        gated, sigmoids = _gate(hidden, biases, width, t, _STRIDE, length, in_width)
        for i in tl.static_range(_STRIDE):
            grad_gated = zeros
            sums: tl.tuple = ()
            for k in tl.static_range(taps):
                grad_gated += weights[k] * window[i + taps - 1 - k]
                sums += (grad_weights[k] + gated[i] * window[i + taps - 1 - k],)
            grad_weights = sums
            grad_gated = tl.where(t + i < length, grad_gated, 0.0)
            grad_value = grad_gated * sigmoids[i]
            grad_gate = grad_gated * gated[i] * (1 - sigmoids[i])
            grad_frame, inside = grad_hidden + (t + i) * 2 * width, in_width & (t + i < frames)
            tl.store(grad_frame, grad_value, inside)
            tl.store(grad_frame + width, grad_gate, inside)
            grad_value_bias += grad_value
            grad_gate_bias += grad_gate
        earlier = window[_STRIDE:]

    partial += (b * tl.num_programs(1) + tl.program_id(1)) * (2 + taps) * width
    tl.store(partial + c, grad_value_bias, in_width)
    tl.store(partial + width + c, grad_gate_bias, in_width)
    for k in tl.static_range(taps):
        tl.store(partial + 2 * width + c * taps + k, grad_weights[k], in_width)
