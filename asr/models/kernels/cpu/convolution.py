"""Apply a gated linear unit and depthwise convolution over time, as in `cuda/convolution.py`."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.models.kernels.cpu import common
from asr.models.kernels.cpu.common import as_rows, as_vector, counts_of, filling
from asr.support.native.jit import inner, kernel
from asr.support.native.vector import f32


def gated_convolution(
    hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor, out: Tensor
) -> None:
    inputs = as_rows(hidden), as_vector(bias), as_vector(weight.T), counts_of(lengths, hidden)
    with filling(out) as outputs:
        _forward(*inputs, *outputs)


def gated_convolution_backward(
    gradient: Tensor,
    hidden: Tensor,
    bias: Tensor,
    weight: Tensor,
    lengths: Tensor,
    grad_hidden: Tensor,
    sums: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias), as_vector(weight.T), counts_of(lengths, hidden)
    grad_bias = torch.zeros(len(hidden), len(bias))
    grad_taps = torch.zeros(len(hidden), *weight.T.shape)
    with filling(grad_hidden) as outputs:
        _backward(as_rows(gradient), *inputs, *outputs, grad_bias, grad_taps)
    torch.cat([grad_bias.sum(0), grad_taps.sum(0).T.flatten()], out=sums)


@inner
def _gate(frame: ndarray, bias: ndarray, halves: ndarray, gated: ndarray) -> None:
    """Write the frame's GLU to `gated`, and leave the values and the sigmoids in `halves`."""
    common.read(frame, halves)
    common.add(bias, halves)
    values, gates = halves[: len(gated)], halves[len(gated) :]
    for c in range(len(gated)):
        gates[c] = common.sigmoid(gates[c])
    for c in range(len(gated)):
        gated[c] = values[c] * gates[c]


@inner
def _gate_backward(grad_gated: ndarray, halves: ndarray) -> None:
    """Replace the values and sigmoids in `halves` with the gradients of the two halves."""
    values, gates = halves[: len(grad_gated)], halves[len(grad_gated) :]
    for c in range(len(grad_gated)):
        grad_value = grad_gated[c] * gates[c]
        gates[c] = grad_value * values[c] * (f32(1) - gates[c])
        values[c] = grad_value


@kernel
def _forward(hidden: ndarray, bias: ndarray, taps: ndarray, counts: ndarray, out: ndarray) -> None:
    size, width = taps.shape
    for b in prange(len(hidden)):
        gated = np.zeros((counts[b] + size - 1, width), np.float32)
        halves, mixed = np.empty(2 * width, np.float32), np.empty(width, np.float32)
        for t in range(counts[b]):
            _gate(hidden[b, t], bias, halves, gated[t + size // 2])
        for t in range(counts[b]):
            mixed[:] = 0
            for k in range(size):
                common.add_product(taps[k], gated[t + k], mixed)
            common.write(mixed, out[b, t])
        common.clear_padding(out[b], counts[b])


@kernel
def _backward(
    gradient: ndarray,
    hidden: ndarray,
    bias: ndarray,
    taps: ndarray,
    counts: ndarray,
    grad_hidden: ndarray,
    grad_bias: ndarray,
    grad_taps: ndarray,
) -> None:
    size, width = taps.shape
    for b in prange(len(hidden)):
        g = np.zeros((counts[b] + size - 1, width), np.float32)
        gated, grad_gated = np.empty(width, np.float32), np.empty(width, np.float32)
        halves = np.empty(2 * width, np.float32)
        for t in range(counts[b]):
            common.read(gradient[b, t], g[t + size // 2])
        for t in range(counts[b]):
            _gate(hidden[b, t], bias, halves, gated)
            grad_gated[:] = 0
            for k in range(size):
                shifted = g[t + size - 1 - k]
                common.add_product(taps[k], shifted, grad_gated)
                common.add_product(gated, shifted, grad_taps[b, k])
            _gate_backward(grad_gated, halves)
            common.add(halves, grad_bias[b])
            common.write(halves, grad_hidden[b, t])
        common.clear_padding(grad_hidden[b], counts[b])
