"""The elementwise layers of `layers.py` as numba kernels, for CPUs.

PyTorch draws a CPU dropout mask one number at a time. Here the mask is a hash of the element's
index and one seed from PyTorch's generator: it vectorises, and the backward pass computes it again.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.native.jit import inner, kernel, scalar
from asr.native.vector import f32

EPSILON = 1e-5
u32 = np.uint32

Mask = tuple[np.uint32, np.uint32, np.float32, bool]  # seed, threshold, scale, with ReLU


def drop(hidden: Tensor, dropout: float, relu: bool) -> Tensor:
    return _Dropout.apply(_rows(hidden), _draw_mask(dropout, relu)).view(hidden.shape)


def dropout_norm(
    hidden: Tensor,
    residual: Tensor | None,
    counts: Tensor,
    weight: Tensor,
    bias: Tensor,
    relu: bool,
    dropout: float,
) -> Tensor:
    """`counts` says how many of each utterance's rows of channels are not padding."""
    rows = _rows(hidden)
    residual = None if residual is None else _rows(residual)
    counts = counts.long().clamp(0, rows.shape[1])
    mask, weight, bias = _draw_mask(dropout, relu), weight.clone(), bias.clone()
    return _DropoutNorm.apply(rows, residual, counts, weight, bias, mask).view(hidden.shape)


def _rows(hidden: Tensor) -> Tensor:
    return hidden.float().contiguous().flatten(1, -2)


def _draw_mask(dropout: float, relu: bool) -> Mask:
    seed = torch.randint(2**32, (1,)).numpy()[0] if dropout else 0
    return u32(seed), u32(dropout * (2**32 - 1)), f32(1 / (1 - dropout)), relu


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, mask: Mask) -> Tensor:
        out = torch.empty_like(hidden)
        _apply_mask(hidden, hidden, mask, out)
        ctx.save_for_backward(out)
        ctx.mask = mask
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (out,) = ctx.saved_tensors
        of_hidden = torch.empty_like(out)
        _apply_mask(gradient.contiguous(), out, ctx.mask, of_hidden)
        return of_hidden, None


class _DropoutNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        residual: Tensor | None,
        counts: Tensor,
        weight: Tensor,
        bias: Tensor,
        mask: Mask,
    ) -> Tensor:
        normalised, out = torch.empty_like(hidden), torch.empty_like(hidden)
        scales = hidden.new_empty(len(hidden), hidden.shape[2])
        added = hidden[:0] if residual is None else residual
        _norm_forward(hidden, added, counts, weight, bias, mask, normalised, scales, out)
        ctx.save_for_backward(hidden, counts, weight, normalised, scales)
        ctx.mask = mask
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, counts, weight, normalised, scales = ctx.saved_tensors
        of_hidden, of_sum = torch.empty_like(hidden), torch.empty_like(hidden)
        affine = hidden.new_zeros(len(hidden), 2, hidden.shape[2])
        _norm_backward(
            gradient.contiguous(), hidden, counts, weight, ctx.mask, normalised, scales,
            of_hidden, of_sum, affine,
        )  # fmt: skip
        of_weight, of_bias = affine.sum(0)
        of_residual = of_sum if ctx.needs_input_grad[1] else None
        return of_hidden, of_residual, None, of_weight, of_bias, None


@scalar
def _random_bits(index: int, seed: np.uint32) -> np.uint32:
    """MurmurHash3's 32-bit finaliser over a Weyl sequence."""
    bits = u32(u32(index) * u32(0x9E3779B9) + seed)
    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
    bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
    return u32(bits ^ (bits >> u32(16)))


@inner
def _mask_rows(values: ndarray, gate: ndarray, first_index: int, mask: Mask, out: ndarray) -> None:
    """out = scaled values, but 0 where dropped or, with ReLU, where `gate` is not positive."""
    seed, threshold, scale, relu = mask
    for i in range(len(out)):
        closed = (_random_bits(first_index + i, seed) < threshold) | (relu & (gate[i] <= 0))
        value = values[i] * scale
        out[i] = f32(0) if closed else value


@kernel
def _apply_mask(values: ndarray, gate: ndarray, mask: Mask, out: ndarray) -> None:
    size = out.shape[1] * out.shape[2]
    for b in prange(len(out)):
        _mask_rows(values[b].ravel(), gate[b].ravel(), np.int64(b) * size, mask, out[b].ravel())


@inner
def _add(values: ndarray, total: ndarray) -> None:
    for i in range(len(values)):
        total[i] += values[i]


@inner
def _normalise(rows: ndarray, mean: ndarray, variance: ndarray, scale: ndarray) -> None:
    """Centre the rows in place, and find each channel's reciprocal deviation."""
    count = max(len(rows), 1)
    for t in range(len(rows)):
        _add(rows[t], mean)
    for c in range(len(mean)):
        mean[c] /= count
    for t in range(len(rows)):
        for c in range(len(mean)):
            centred = rows[t, c] - mean[c]
            rows[t, c] = centred
            variance[c] += centred * centred
    for c in range(len(mean)):
        scale[c] = 1 / math.sqrt(variance[c] / count + EPSILON)


@inner
def _scale(rows: ndarray, scale: ndarray, weight: ndarray, bias: ndarray, out: ndarray) -> None:
    for t in range(len(rows)):
        for c in range(len(scale)):
            value = rows[t, c] * scale[c]
            rows[t, c] = value
            out[t, c] = value * weight[c] + bias[c]


@kernel
def _norm_forward(
    hidden: ndarray,
    residual: ndarray,
    counts: ndarray,
    weight: ndarray,
    bias: ndarray,
    mask: Mask,
    normalised: ndarray,
    scales: ndarray,
    out: ndarray,
) -> None:
    _, frames, channels = hidden.shape
    for b in prange(len(hidden)):
        source, rows = hidden[b, : counts[b]].ravel(), normalised[b, : counts[b]]
        _mask_rows(source, source, np.int64(b) * frames * channels, mask, rows.ravel())
        if len(residual):
            _add(residual[b, : counts[b]].ravel(), rows.ravel())
        _normalise(rows, np.zeros(channels), np.zeros(channels), scales[b])
        _scale(rows, scales[b], weight, bias, out[b])
        out[b, counts[b] :] = 0


@inner
def _undo_norm(
    gradient: ndarray, rows: ndarray, weight: ndarray, scale: ndarray, affine: ndarray, out: ndarray
) -> None:
    """out = weight * scale * (g - mean(g) - y * mean(g * y)), for normalised rows y."""
    of_weight, of_bias = affine[0], affine[1]
    for t in range(len(rows)):
        for c in range(len(scale)):
            of_weight[c] += gradient[t, c] * rows[t, c]
            of_bias[c] += gradient[t, c]
    share = f32(1 / max(len(rows), 1))
    for t in range(len(rows)):
        for c in range(len(scale)):
            explained = (of_bias[c] + rows[t, c] * of_weight[c]) * share
            out[t, c] = weight[c] * scale[c] * (gradient[t, c] - explained)


@kernel
def _norm_backward(
    gradient: ndarray,
    hidden: ndarray,
    counts: ndarray,
    weight: ndarray,
    mask: Mask,
    normalised: ndarray,
    scales: ndarray,
    of_hidden: ndarray,
    of_sum: ndarray,
    affine: ndarray,
) -> None:
    size = hidden.shape[1] * hidden.shape[2]
    for b in prange(len(hidden)):
        _undo_norm(gradient[b], normalised[b, : counts[b]], weight, scales[b], affine[b], of_sum[b])
        of_sum[b, counts[b] :] = 0
        first_index = np.int64(b) * size
        _mask_rows(of_sum[b].ravel(), hidden[b].ravel(), first_index, mask, of_hidden[b].ravel())
