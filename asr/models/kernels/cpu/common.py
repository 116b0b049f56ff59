"""Read and write frames of either type, and apply the kernels' shared steps to one frame."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.models.base import FIRST_FACTOR, SECOND_FACTOR, WEYL_STEP, threshold_and_gain
from asr.support.native.jit import inner, scalar
from asr.support.native.vector import exp, f32, from_bfloat16, to_bfloat16, u32


def as_rows(hidden: Tensor | None) -> Tensor:
    """View float32 or bfloat16 as 16-bit words, so one compiled kernel serves any mix of them.

    A kernel tells the type from a frame's length. None becomes a tensor with no rows.
    """
    if hidden is None or not hidden.numel():
        return torch.empty(0, 0, 0, dtype=torch.uint16)
    return (hidden.float() if hidden.dtype == torch.float16 else hidden).view(torch.uint16)


@contextlib.contextmanager
def filling(*outputs: Tensor) -> Iterator[list[Tensor]]:
    """Yield the outputs as rows. A float16 output is written in float32 first, then copied."""
    wide = [out.float() if out.dtype == torch.float16 else out for out in outputs]
    yield [as_rows(output) for output in wide]
    for out, written in zip(outputs, wide):
        if out is not written:
            out.copy_(written)


def as_vector(parameter: Tensor | None, width: int = 0) -> Tensor:
    if parameter is None:
        return torch.zeros(width)
    return parameter.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def counts_of(lengths: Tensor, hidden: Tensor) -> Tensor:
    return lengths.long().clamp(0, hidden.shape[1])


def mask_arguments(
    seeds: Tensor | None, rate: float, batch: int, scale: float = 1.0
) -> tuple[Tensor, np.uint32, np.float32]:
    if seeds is None:
        return torch.zeros(batch, dtype=torch.long), u32(0), f32(scale)
    threshold, gain = threshold_and_gain(rate)
    return seeds, u32(threshold), f32(gain * scale)


@inner
def read(frame: ndarray, out: ndarray) -> None:
    if len(frame) == len(out):
        for c in range(len(out)):
            out[c] = from_bfloat16(frame[c])
    else:
        values = frame.view(np.float32)
        for c in range(len(out)):
            out[c] = values[c]


@inner
def write(values: ndarray, frame: ndarray) -> None:
    if len(frame) == len(values):
        for c in range(len(values)):
            frame[c] = to_bfloat16(values[c])
    else:
        out = frame.view(np.float32)
        for c in range(len(values)):
            out[c] = values[c]


@inner
def clear_padding(rows: ndarray, count: int) -> None:
    for t in range(count, len(rows)):
        for c in range(rows.shape[1]):
            rows[t, c] = 0


@inner
def add(values: ndarray, total: ndarray) -> None:
    for c in range(len(values)):
        total[c] += values[c]


@inner
def add_product(first: ndarray, second: ndarray, total: ndarray) -> None:
    for c in range(len(total)):
        total[c] += first[c] * second[c]


@inner
def scale_and_shift(values: ndarray, factors: ndarray, shifts: ndarray, out: ndarray) -> None:
    for c in range(len(out)):
        out[c] = values[c] * factors[c] + shifts[c]


@scalar
def _hash(bits: np.uint32) -> np.uint32:
    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(FIRST_FACTOR))
    bits = u32(u32(bits ^ (bits >> u32(13))) * u32(SECOND_FACTOR))
    return u32(bits ^ (bits >> u32(16)))


@inner
def drop(values: ndarray, t: int, seed: int, threshold: np.uint32, gain: np.float32) -> None:
    """Apply frame t's dropout mask, as `asr.models.base` defines it."""
    if threshold == 0 and gain == 1:
        return
    state = u32(u32(t * len(values)) * u32(WEYL_STEP) + _hash(u32(seed)))
    lowest = u32(min(int(threshold) << 8, 2**32 - 1))
    for c in range(len(values)):
        value = values[c] * gain
        values[c] = f32(0) if _hash(state) < lowest else value
        state = u32(state + u32(WEYL_STEP))


@inner
def relu_backward(inputs: ndarray, gradient: ndarray) -> None:
    """Zero the gradient where ReLU's input was not positive. NaN passes."""
    for c in range(len(gradient)):
        value = gradient[c]
        gradient[c] = f32(0) if inputs[c] <= 0 else value


@inner
def relu(values: ndarray) -> None:
    for c in range(len(values)):
        value = values[c]
        values[c] = f32(0) if value <= 0 else value


@scalar
def sigmoid(x: np.float32) -> np.float32:
    small = exp(-abs(x))
    return (small if x < 0 else f32(1)) / (f32(1) + small)


@inner
def silu(values: ndarray) -> None:
    for c in range(len(values)):
        values[c] *= sigmoid(values[c])


@inner
def silu_backward(inputs: ndarray, gradient: ndarray) -> None:
    for c in range(len(inputs)):
        gate = sigmoid(inputs[c])
        gradient[c] *= gate * (f32(1) + inputs[c] * (f32(1) - gate))
