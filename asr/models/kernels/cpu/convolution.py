"""A gated linear unit, then a depthwise convolution over time, as in `cuda`'s file."""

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
    of_hidden: Tensor,
    sums: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias), as_vector(weight.T), counts_of(lengths, hidden)
    of_bias, of_taps = (
        torch.zeros(len(hidden), len(bias)),
        torch.zeros(len(hidden), *weight.T.shape),
    )
    with filling(of_hidden) as outputs:
        _backward(as_rows(gradient), *inputs, *outputs, of_bias, of_taps)
    torch.cat([of_bias.sum(0), of_taps.sum(0).T.flatten()], out=sums)


@inner
def _gate(frame: ndarray, bias: ndarray, halves: ndarray, gated: ndarray) -> None:
    """`halves` is left with the values, and then the sigmoids of their gates."""
    common.read(frame, halves)
    common.add(bias, halves)
    values, gates = halves[: len(gated)], halves[len(gated) :]
    for c in range(len(gated)):
        gates[c] = common.sigmoid(gates[c])
    for c in range(len(gated)):
        gated[c] = values[c] * gates[c]


@inner
def _undo_gate(of_gated: ndarray, halves: ndarray) -> None:
    """Turn what `_gate` left into the gradients of the two halves."""
    values, gates = halves[: len(of_gated)], halves[len(of_gated) :]
    for c in range(len(of_gated)):
        of_value = of_gated[c] * gates[c]
        gates[c] = of_value * values[c] * (f32(1) - gates[c])
        values[c] = of_value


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
    of_hidden: ndarray,
    of_bias: ndarray,
    of_taps: ndarray,
) -> None:
    size, width = taps.shape
    for b in prange(len(hidden)):
        g = np.zeros((counts[b] + size - 1, width), np.float32)
        gated, of_gated = np.empty(width, np.float32), np.empty(width, np.float32)
        halves = np.empty(2 * width, np.float32)
        for t in range(counts[b]):
            common.read(gradient[b, t], g[t + size // 2])
        for t in range(counts[b]):
            _gate(hidden[b, t], bias, halves, gated)
            of_gated[:] = 0
            for k in range(size):
                shifted = g[t + size - 1 - k]
                common.add_product(taps[k], shifted, of_gated)
                common.add_product(gated, shifted, of_taps[b, k])
            _undo_gate(of_gated, halves)
            common.add(halves, of_bias[b])
            common.write(halves, of_hidden[b, t])
        common.clear_padding(of_hidden[b], counts[b])
