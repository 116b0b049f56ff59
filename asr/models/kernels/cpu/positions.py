"""Split off queries, keys and values, and rotate the first two, as in `cuda/positions.py`."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.models.kernels.cpu import common
from asr.models.kernels.cpu.common import as_rows, as_vector, counts_of, filling
from asr.support.native.jit import inner, kernel
from asr.support.native.vector import f32


def rotary(
    hidden: Tensor,
    bias: Tensor,
    angles: Tensor,
    lengths: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias), angles.float(), counts_of(lengths, hidden)
    with filling(query, key, value) as outputs:
        _forward(*inputs, *outputs)


def rotary_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    angles: Tensor,
    lengths: Tensor,
    grad_hidden: Tensor,
    sums: Tensor,
) -> None:
    gradients = as_rows(grad_query), as_rows(grad_key), as_rows(grad_value)
    partial = torch.zeros(len(grad_hidden), len(sums))
    with filling(grad_hidden) as outputs:
        _backward(*gradients, angles.float(), counts_of(lengths, grad_hidden), *outputs, partial)
    torch.sum(partial, 0, out=sums)


@inner
def _rotate(heads: ndarray, angles: ndarray, direction: np.float32) -> None:
    half = len(angles) // 2
    cos, sin = angles[:half], angles[half:]
    for start in range(0, len(heads), len(angles)):
        firsts, seconds = heads[start : start + half], heads[start + half : start + 2 * half]
        for i in range(half):
            first, second = firsts[i], seconds[i]
            firsts[i] = first * cos[i] - second * sin[i] * direction
            seconds[i] = second * cos[i] + first * sin[i] * direction


@kernel
def _forward(
    hidden: ndarray,
    bias: ndarray,
    angles: ndarray,
    counts: ndarray,
    query: ndarray,
    key: ndarray,
    value: ndarray,
) -> None:
    width = len(bias) // 3
    for b in prange(len(hidden)):
        x = np.empty(3 * width, np.float32)
        for t in range(counts[b]):
            common.read(hidden[b, t], x)
            common.add(bias, x)
            _rotate(x[: 2 * width], angles[t], f32(1))
            common.write(x[:width], query[b, t])
            common.write(x[width : 2 * width], key[b, t])
            common.write(x[2 * width :], value[b, t])
        common.clear_padding(query[b], counts[b])
        common.clear_padding(key[b], counts[b])
        common.clear_padding(value[b], counts[b])


@kernel
def _backward(
    grad_query: ndarray,
    grad_key: ndarray,
    grad_value: ndarray,
    angles: ndarray,
    counts: ndarray,
    grad_hidden: ndarray,
    partial: ndarray,
) -> None:
    width = partial.shape[1] // 3
    for b in prange(len(grad_hidden)):
        g = np.empty(3 * width, np.float32)
        for t in range(counts[b]):
            common.read(grad_query[b, t], g[:width])
            common.read(grad_key[b, t], g[width : 2 * width])
            common.read(grad_value[b, t], g[2 * width :])
            _rotate(g[: 2 * width], angles[t], f32(-1))
            common.add(g, partial[b])
            common.write(g, grad_hidden[b, t])
        common.clear_padding(grad_hidden[b], counts[b])
