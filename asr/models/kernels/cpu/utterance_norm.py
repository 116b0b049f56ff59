"""Normalise z = residual + dropout(relu(hidden + bias)), as in `cuda/utterance_norm.py`."""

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
from asr.support.native.vector import f32


def instance_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    relu: bool,
    out: Tensor,
    moments: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias, hidden.shape[2]), as_rows(residual)
    affine = as_vector(norm_weight), as_vector(norm_bias)
    mask = mask_arguments(seeds, dropout, len(hidden))
    with filling(out) as outputs:
        _forward(*inputs, *affine, counts_of(lengths, hidden), *mask, relu, *outputs, moments)


def instance_norm_backward(
    gradient: Tensor,
    moments: Tensor,
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    relu: bool,
    grad_hidden: Tensor,
    grad_residual: Tensor,
    sums: Tensor,
) -> None:
    inputs = as_rows(hidden), as_vector(bias, hidden.shape[2]), as_rows(residual)
    rest = as_vector(norm_weight), counts_of(lengths, hidden)
    mask = mask_arguments(seeds, dropout, len(hidden))
    partial = torch.zeros(len(hidden), *sums.shape)
    with filling(grad_hidden, grad_residual) as outputs:
        _backward(as_rows(gradient), moments, *inputs, *rest, *mask, relu, *outputs, partial)
    torch.sum(partial, 0, out=sums)


@inner
def _compute_z(
    hidden: ndarray,
    bias: ndarray,
    residual: ndarray,
    b: int,
    seed: int,
    threshold: np.uint32,
    gain: np.float32,
    relu: bool,
    scratch: ndarray,
    z: ndarray,
) -> None:
    for t in range(len(z)):
        frame = z[t]
        common.read(hidden[b, t], frame)
        common.add(bias, frame)
        if relu:
            common.relu(frame)
        common.drop(frame, t, seed, threshold, gain)
        if len(residual):
            common.read(residual[b, t], scratch)
            common.add(scratch, frame)


@inner
def _find_moments(z: ndarray, sums: ndarray, mean: ndarray, scale: ndarray) -> None:
    """Write each channel's mean and reciprocal deviation. `sums` is two rows of float64 zeros."""
    count, totals, squares = max(len(z), 1), sums[0], sums[1]
    for t in range(len(z)):
        frame = z[t]
        for c in range(len(mean)):
            value = np.float64(frame[c])
            totals[c] += value
            squares[c] += value * value
    for c in range(len(mean)):
        average = totals[c] / count
        mean[c] = average
        scale[c] = 1 / math.sqrt(abs(squares[c] / count - average * average) + EPSILON)


@inner
def _standardise(frame: ndarray, mean: ndarray, scale: ndarray) -> None:
    for c in range(len(frame)):
        frame[c] = (frame[c] - mean[c]) * scale[c]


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
    relu: bool,
    out: ndarray,
    moments: ndarray,
) -> None:
    width = len(bias)
    for b in prange(len(hidden)):
        z, scratch = np.empty((counts[b], width), np.float32), np.empty(width, np.float32)
        mean, scale = moments[b, 0], moments[b, 1]
        _compute_z(hidden, bias, residual, b, seeds[b], threshold, gain, relu, scratch, z)
        _find_moments(z, np.zeros((2, width)), mean, scale)
        for t in range(counts[b]):
            _standardise(z[t], mean, scale)
            common.scale_and_shift(z[t], norm_weight, norm_bias, scratch)
            common.write(scratch, out[b, t])
        common.clear_padding(out[b], counts[b])


@inner
def _norm_backward(
    y: ndarray, norm_weight: ndarray, scale: ndarray, sums: ndarray, count: int, g: ndarray
) -> None:
    share, grad_norm_weight, grad_norm_bias = f32(1 / count), sums[1], sums[2]
    for c in range(len(g)):
        projection = (grad_norm_bias[c] + y[c] * grad_norm_weight[c]) * share
        g[c] = norm_weight[c] * scale[c] * (g[c] - projection)


@kernel
def _backward(
    gradient: ndarray,
    moments: ndarray,
    hidden: ndarray,
    bias: ndarray,
    residual: ndarray,
    norm_weight: ndarray,
    counts: ndarray,
    seeds: ndarray,
    threshold: np.uint32,
    gain: np.float32,
    relu: bool,
    grad_hidden: ndarray,
    grad_residual: ndarray,
    partial: ndarray,
) -> None:
    width = len(bias)
    for b in prange(len(hidden)):
        y = np.empty((counts[b], width), np.float32)
        x, g = np.empty(width, np.float32), np.empty(width, np.float32)
        mean, scale, sums = moments[b, 0], moments[b, 1], partial[b]
        _compute_z(hidden, bias, residual, b, seeds[b], threshold, gain, relu, x, y)
        for t in range(counts[b]):
            _standardise(y[t], mean, scale)
            common.read(gradient[b, t], g)
            common.add_product(g, y[t], sums[1])
            common.add(g, sums[2])
        for t in range(counts[b]):
            common.read(gradient[b, t], g)
            _norm_backward(y[t], norm_weight, scale, sums, counts[b], g)
            if len(residual):
                common.write(g, grad_residual[b, t])
            if relu:
                common.read(hidden[b, t], x)
                common.add(bias, x)
                common.relu_backward(x, g)
            common.drop(g, t, seeds[b], threshold, gain)
            common.add(g, sums[0])
            common.write(g, grad_hidden[b, t])
        common.clear_padding(grad_hidden[b], counts[b])
        if len(residual):
            common.clear_padding(grad_residual[b], counts[b])
