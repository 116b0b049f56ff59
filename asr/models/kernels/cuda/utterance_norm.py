"""Normalise z = residual + dropout(relu(hidden + bias)) over each utterance's frames.

A program walks some channels of one utterance twice: for their sums, and then for the result. z is
never stored. With y the normalised z, g the output's gradient, and means over the frames:

    gradient of z = norm_weight / deviation * (g - mean(g) - y * mean(g * y))
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.models.kernels.cuda import common
from asr.models.kernels.cuda.common import kept, kernel, read, read_vector, tile_of
from asr.support.native.gpu import tiles

_ROWS, _COLUMNS = tl.constexpr(64), tl.constexpr(32)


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
    batch, frames, width = hidden.shape
    inputs = hidden, bias, residual, norm_weight, norm_bias
    mask = common.mask_arguments(lengths, seeds, dropout)
    _forward[tiles(width, _COLUMNS.value), batch](
        *inputs, out, moments, *mask, frames, width, relu, num_warps=8
    )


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
    batch, frames, width = hidden.shape
    inputs = gradient, moments, hidden, bias, residual, norm_weight
    partial = sums.new_empty(batch, *sums.shape)
    outputs = grad_hidden, None if residual is None else grad_residual, partial
    mask = common.mask_arguments(lengths, seeds, dropout)
    _backward[tiles(width, _COLUMNS.value), batch](
        *inputs, *outputs, *mask, frames, width, relu, num_warps=8
    )
    torch.sum(partial, 0, out=sums)


@triton.jit
def _compute_z(
    hidden: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    offsets: tl.tensor,
    is_audio: tl.tensor,
    keep: tl.tensor,
    gain: tl.tensor,
    relu: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile of z, and the mask of the elements that depend on `hidden`."""
    x = read(hidden + offsets, is_audio) + shift
    passes = keep & is_audio
    if relu:
        passes = passes & ~(x <= 0)  # NaN passes.
    z = tl.where(passes, x * gain, 0.0)
    if residual is not None:
        z += read(residual + offsets, is_audio)
    return z, passes


@kernel
def _forward(
    hidden: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    lengths: tl.tensor,
    seeds: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    relu: tl.constexpr,
) -> None:
    b, c = tl.program_id(1), tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    seed, shift = tl.load(seeds + b), read_vector(bias, c, width)
    length = tl.minimum(tl.load(lengths + b).to(tl.int32), frames)

    # Each row of the tile keeps Welford's running mean and squared distances for its frames.
    means = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    squares = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    seen = tl.zeros((_ROWS, 1), tl.float32)
    for first in range(0, length, _ROWS):
        t = first + tl.arange(0, _ROWS)
        offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
        keep = kept(seed, t, c, width, threshold)
        z = _compute_z(hidden, shift, residual, offsets, is_audio, keep, gain, relu)[0]
        seen += (t < length)[:, None].to(tl.float32)
        distance = tl.where(is_audio, z - means, 0.0)
        means += distance * (1 / tl.maximum(seen, 1.0))
        squares += distance * (z - means)
    count = tl.maximum(length, 1).to(tl.float32)
    mean = tl.sum(means * seen, 0) / count
    gaps = means - mean[None, :]
    scale = 1 / tl.sqrt(tl.sum(squares + seen * gaps * gaps, 0) / count + common.EPSILON)
    tl.store(moments + 2 * b * width + c, mean, c < width)
    tl.store(moments + (2 * b + 1) * width + c, scale, c < width)

    factor = scale[None, :] * read_vector(norm_weight, c, width)
    offset = read_vector(norm_bias, c, width)
    for first in range(0, frames, _ROWS):
        t = first + tl.arange(0, _ROWS)
        offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
        keep = kept(seed, t, c, width, threshold)
        z = _compute_z(hidden, shift, residual, offsets, is_audio, keep, gain, relu)[0]
        normed = (z - mean[None, :]) * factor + offset
        tl.store(out + offsets, tl.where(is_audio, normed, 0.0), inside)


@kernel
def _backward(
    gradient: tl.tensor,
    moments: tl.tensor,
    hidden: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    grad_hidden: tl.tensor,
    grad_residual: tl.tensor,
    partial: tl.tensor,
    lengths: tl.tensor,
    seeds: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    relu: tl.constexpr,
) -> None:
    b, c = tl.program_id(1), tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    seed, shift = tl.load(seeds + b), read_vector(bias, c, width)
    length = tl.minimum(tl.load(lengths + b).to(tl.int32), frames)
    mean = read_vector(moments + 2 * b * width, c, width)
    scale = read_vector(moments + (2 * b + 1) * width, c, width)

    sum_g = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    sum_gy = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for first in range(0, length, _ROWS):
        t = first + tl.arange(0, _ROWS)
        offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
        keep = kept(seed, t, c, width, threshold)
        z = _compute_z(hidden, shift, residual, offsets, is_audio, keep, gain, relu)[0]
        g = read(gradient + offsets, is_audio)
        sum_g += g
        sum_gy += g * (z - mean) * scale
    grad_norm_bias, grad_norm_weight = tl.sum(sum_g, 0), tl.sum(sum_gy, 0)

    share = 1 / tl.maximum(length, 1).to(tl.float32)
    factor = scale * read_vector(norm_weight, c, width)
    grad_bias = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for first in range(0, frames, _ROWS):
        t = first + tl.arange(0, _ROWS)
        offsets, inside, is_audio = tile_of(lengths, b, t, c, frames, width)
        keep = kept(seed, t, c, width, threshold)
        z, passes = _compute_z(hidden, shift, residual, offsets, is_audio, keep, gain, relu)
        y = (z - mean) * scale
        projection = (grad_norm_bias[None, :] + y * grad_norm_weight[None, :]) * share
        grad_z = tl.where(is_audio, factor * (read(gradient + offsets, is_audio) - projection), 0.0)
        if grad_residual is not None:
            tl.store(grad_residual + offsets, grad_z, inside)
        grad_x = tl.where(passes, grad_z * gain, 0.0)
        tl.store(grad_hidden + offsets, grad_x, inside)
        grad_bias += grad_x
    partial += 3 * b * width + c
    tl.store(partial, tl.sum(grad_bias, 0), c < width)
    tl.store(partial + width, grad_norm_weight, c < width)
    tl.store(partial + 2 * width, grad_norm_bias, c < width)
