"""Queries, keys and values, the first two turned by their positions, as in `cuda`'s file."""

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
    turns: Tensor,
    lengths: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias), turns.float(), counts_of(lengths, hidden)
    with filling(query, key, value) as outputs:
        _forward(*inputs, *outputs)


def rotary_backward(
    of_query: Tensor,
    of_key: Tensor,
    of_value: Tensor,
    turns: Tensor,
    lengths: Tensor,
    of_hidden: Tensor,
    sums: Tensor,
) -> None:
    gradients = as_rows(of_query), as_rows(of_key), as_rows(of_value)
    partial = torch.zeros(len(of_hidden), len(sums))
    with filling(of_hidden) as outputs:
        _backward(*gradients, turns.float(), counts_of(lengths, of_hidden), *outputs, partial)
    torch.sum(partial, 0, out=sums)


@inner
def _turn(heads: ndarray, turn: ndarray, direction: np.float32) -> None:
    half = len(turn) // 2
    cos, sin = turn[:half], turn[half:]
    for start in range(0, len(heads), len(turn)):
        firsts, seconds = heads[start : start + half], heads[start + half : start + 2 * half]
        for i in range(half):
            first, second = firsts[i], seconds[i]
            firsts[i] = first * cos[i] - second * sin[i] * direction
            seconds[i] = second * cos[i] + first * sin[i] * direction


@kernel
def _forward(
    hidden: ndarray,
    bias: ndarray,
    turns: ndarray,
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
            _turn(x[: 2 * width], turns[t], f32(1))
            common.write(x[:width], query[b, t])
            common.write(x[width : 2 * width], key[b, t])
            common.write(x[2 * width :], value[b, t])
        common.clear_padding(query[b], counts[b])
        common.clear_padding(key[b], counts[b])
        common.clear_padding(value[b], counts[b])


@kernel
def _backward(
    of_query: ndarray,
    of_key: ndarray,
    of_value: ndarray,
    turns: ndarray,
    counts: ndarray,
    of_hidden: ndarray,
    partial: ndarray,
) -> None:
    width = partial.shape[1] // 3
    for b in prange(len(of_hidden)):
        g = np.empty(3 * width, np.float32)
        for t in range(counts[b]):
            common.read(of_query[b, t], g[:width])
            common.read(of_key[b, t], g[width : 2 * width])
            common.read(of_value[b, t], g[2 * width :])
            _turn(g[: 2 * width], turns[t], f32(-1))
            common.add(g, partial[b])
            common.write(g, of_hidden[b, t])
        common.clear_padding(of_hidden[b], counts[b])
