"""Compute residual + scale * dropout(hidden + bias) and its norm, as in `cuda/frame_norm.py`."""

import math

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.models.kernels.cpu import common
from asr.models.kernels.cpu.common import as_rows, as_vector, counts_of, filling, mask_arguments
from asr.models.kernels.reference import EPSILON
from asr.support.native.jit import inner, kernel
from asr.support.native.sums import row_dot, row_sum
from asr.support.native.vector import f32


def layer_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    scale: float,
    silu: bool,
    _dtype: torch.dtype,
    total: Tensor,
    normed: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias, hidden.shape[2]), as_rows(residual)
    affine = as_vector(norm_weight), as_vector(norm_bias)
    mask = mask_arguments(seeds, dropout, len(hidden), scale)
    with filling(total, normed) as outputs:
        _forward(*inputs, *affine, counts_of(lengths, hidden), *mask, silu, *outputs)


def layer_norm_backward(
    grad_normed: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    scale: float,
    silu: bool,
    _hidden_dtype: torch.dtype,
    _has_residual: bool,
    grad_hidden: Tensor,
    grad_residual: Tensor,
    sums: Tensor,
) -> None:
    inputs = as_rows(grad_normed), as_rows(grad_total), as_rows(total)
    affine = as_vector(norm_weight), as_vector(norm_bias)
    mask = mask_arguments(seeds, dropout, len(total), scale)
    partial = torch.zeros(len(total), *sums.shape)
    with filling(grad_hidden, grad_residual) as outputs:
        _backward(*inputs, *affine, counts_of(lengths, total), *mask, silu, *outputs, partial)
    torch.sum(partial, 0, out=sums)


@inner
def _normalise(x: ndarray) -> np.float32:
    """Normalise `x` in place, and return its reciprocal deviation."""
    mean = row_sum(x, f32(0)) / f32(len(x))
    for c in range(len(x)):
        x[c] -= mean
    reciprocal = f32(1) / f32(math.sqrt(row_dot(x, x) / f32(len(x)) + f32(EPSILON)))
    for c in range(len(x)):
        x[c] *= reciprocal
    return reciprocal


@inner
def _norm_backward(y: ndarray, norm_weight: ndarray, reciprocal: np.float32, g: ndarray) -> None:
    for c in range(len(g)):
        g[c] *= norm_weight[c]
    mean_g, mean_gy = row_sum(g, f32(0)) / f32(len(g)), row_dot(g, y) / f32(len(g))
    for c in range(len(g)):
        g[c] = (g[c] - mean_g - y[c] * mean_gy) * reciprocal


@kernel
def _forward(
    hidden: ndarray,
    bias: ndarray,
    residual: ndarray,
    norm_weight: ndarray,
    norm_bias: ndarray,
    counts: ndarray,
    seeds: ndarray,
    threshold: np.uint32,
    gain: np.float32,
    silu: bool,
    total: ndarray,
    normed: ndarray,
) -> None:
    for b in prange(len(hidden)):
        x, scratch = np.empty(len(bias), np.float32), np.empty(len(bias), np.float32)
        for t in range(counts[b]):
            common.read(hidden[b, t], x)
            common.add(bias, x)
            common.drop(x, t, seeds[b], threshold, gain)
            if len(residual):
                common.read(residual[b, t], scratch)
                common.add(scratch, x)
            common.write(x, total[b, t])
            _normalise(x)
            common.scale_and_shift(x, norm_weight, norm_bias, scratch)
            if silu:
                common.silu(scratch)
            common.write(scratch, normed[b, t])
        common.clear_padding(total[b], counts[b])
        common.clear_padding(normed[b], counts[b])


@kernel
def _backward(
    grad_normed: ndarray,
    grad_total: ndarray,
    total: ndarray,
    norm_weight: ndarray,
    norm_bias: ndarray,
    counts: ndarray,
    seeds: ndarray,
    threshold: np.uint32,
    gain: np.float32,
    silu: bool,
    grad_hidden: ndarray,
    grad_residual: ndarray,
    partial: ndarray,
) -> None:
    width = len(norm_weight)
    for b in prange(len(total)):
        y, g = np.empty(width, np.float32), np.empty(width, np.float32)
        scratch, sums = np.empty(width, np.float32), partial[b]
        for t in range(counts[b]):
            common.read(total[b, t], y)
            reciprocal = _normalise(y)
            common.read(grad_normed[b, t], g)
            if silu:
                common.scale_and_shift(y, norm_weight, norm_bias, scratch)
                common.silu_backward(scratch, g)
            common.add_product(g, y, sums[1])
            common.add(g, sums[2])
            _norm_backward(y, norm_weight, reciprocal, g)
            if len(grad_total):
                common.read(grad_total[b, t], scratch)
                common.add(scratch, g)
            if len(grad_residual):
                common.write(g, grad_residual[b, t])
            common.drop(g, t, seeds[b], threshold, gain)
            common.add(g, sums[0])
            common.write(g, grad_hidden[b, t])
        common.clear_padding(grad_hidden[b], counts[b])
        if len(grad_residual):
            common.clear_padding(grad_residual[b], counts[b])
