"""Compute dropout(activation(hidden + bias))."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.models.kernels.cpu import common
from asr.models.kernels.cpu.common import as_rows, as_vector, counts_of, filling, mask_arguments
from asr.support.native.jit import kernel

_NONE, _RELU, _SILU = range(3)
_KINDS = {"none": _NONE, "relu": _RELU, "silu": _SILU}


def activate(
    hidden: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    activation: str,
    out: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias, hidden.shape[2]), counts_of(lengths, hidden)
    mask = mask_arguments(seeds, dropout, len(hidden))
    with filling(out) as outputs:
        _forward(*inputs, *mask, _KINDS[activation], *outputs)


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
    inputs = as_rows(hidden), as_vector(bias, hidden.shape[2]), counts_of(lengths, hidden)
    mask, partial = mask_arguments(seeds, dropout, len(hidden)), torch.zeros(len(hidden), len(sums))
    with filling(grad_hidden) as outputs:
        _backward(as_rows(gradient), *inputs, *mask, _KINDS[activation], *outputs, partial)
    torch.sum(partial, 0, out=sums)


@kernel
def _forward(
    hidden: ndarray,
    bias: ndarray,
    counts: ndarray,
    seeds: ndarray,
    threshold: np.uint32,
    gain: np.float32,
    kind: int,
    out: ndarray,
) -> None:
    for b in prange(len(hidden)):
        x = np.empty(len(bias), np.float32)
        for t in range(counts[b]):
            common.read(hidden[b, t], x)
            common.add(bias, x)
            if kind == _RELU:
                common.relu(x)
            elif kind == _SILU:
                common.silu(x)
            common.drop(x, t, seeds[b], threshold, gain)
            common.write(x, out[b, t])
        common.clear_padding(out[b], counts[b])


@kernel
def _backward(
    gradient: ndarray,
    hidden: ndarray,
    bias: ndarray,
    counts: ndarray,
    seeds: ndarray,
    threshold: np.uint32,
    gain: np.float32,
    kind: int,
    grad_hidden: ndarray,
    partial: ndarray,
) -> None:
    for b in prange(len(hidden)):
        x, g = np.empty(len(bias), np.float32), np.empty(len(bias), np.float32)
        for t in range(counts[b]):
            common.read(hidden[b, t], x)
            common.add(bias, x)
            common.read(gradient[b, t], g)
            if kind == _RELU:
                common.relu_backward(x, g)
            elif kind == _SILU:
                common.silu_backward(x, g)
            common.drop(g, t, seeds[b], threshold, gain)
            common.add(g, partial[b])
            common.write(g, grad_hidden[b, t])
        common.clear_padding(grad_hidden[b], counts[b])
