"""Compute the fused layers in plain PyTorch, on any device, differentiated by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.models.base import FIRST_FACTOR, SECOND_FACTOR, WEYL_STEP, threshold_and_gain, zero_padding

EPSILON = 1e-5

_ACTIVATIONS = {"relu": F.relu, "silu": F.silu, "none": lambda hidden: hidden}
_LOW_BITS = 2**32 - 1


def activate(
    hidden: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    activation: str,
) -> Tensor:
    activated = _ACTIVATIONS[activation](_masked_input(hidden, bias, lengths))
    return _drop(activated, seeds, dropout).to(hidden.dtype)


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
) -> tuple[Tensor]:
    total = _masked_input(hidden, bias, lengths)
    total = _drop(total.relu() if relu else total, seeds, dropout)
    if residual is not None:
        total = total + _masked_input(residual, None, lengths)
    counts = lengths.clamp_min(1)[:, None, None]
    centred = zero_padding(total - total.sum(1, keepdim=True) / counts, lengths, 1)
    variance = centred.square().sum(1, keepdim=True) / counts
    normed = centred * (norm_weight * (variance + EPSILON).rsqrt()) + norm_bias
    return (zero_padding(normed, lengths, 1).to(hidden.dtype),)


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
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    total = scale * _drop(_masked_input(hidden, bias, lengths), seeds, dropout)
    if residual is not None:
        total = total + _masked_input(residual, None, lengths)
    total = zero_padding(total, lengths, 1)
    affine = norm_weight.to(total.dtype), norm_bias.to(total.dtype)
    normed = F.layer_norm(total, norm_weight.shape, *affine, EPSILON)
    return total, zero_padding(F.silu(normed) if silu else normed, lengths, 1).to(dtype)


def gated_convolution(hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    gated = F.glu(_masked_input(hidden, bias, lengths)).transpose(1, 2)
    channels, kernel = map(int, weight.shape)
    mixed = F.conv1d(gated, weight[:, None].to(gated.dtype), padding=kernel // 2, groups=channels)
    return zero_padding(mixed.transpose(1, 2), lengths, 1).to(hidden.dtype)


def depthwise(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    time_stride: int,
    stride: int,
    padding: int,
    dtype: torch.dtype,
) -> Tensor:
    planes, groups = hidden.permute(0, 3, 1, 2).float(), hidden.shape[3]
    parameters = weight[:, None].float(), None if bias is None else bias.float()
    mixed = F.conv2d(planes, *parameters, (time_stride, stride), (padding, 1), groups=groups)
    return mixed.permute(0, 2, 3, 1).to(dtype)


def rotary(
    hidden: Tensor, bias: Tensor, angles: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = _masked_input(hidden, bias, lengths).chunk(3, -1)
    cos, sin = angles[:, None].chunk(2, -1)

    def rotate(vectors: Tensor) -> Tensor:
        heads = vectors.reshape(vectors.shape[0], vectors.shape[1], -1, angles.shape[1])
        first, second = heads.chunk(2, -1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.flatten(2).to(hidden.dtype)

    return rotate(query), rotate(key), value.to(hidden.dtype)


def _masked_input(hidden: Tensor, bias: Tensor | None, lengths: Tensor) -> Tensor:
    wide = hidden if hidden.dtype == torch.float64 else hidden.float()
    return zero_padding(wide if bias is None else wide + bias, lengths, time_axis=1)


def _drop(hidden: Tensor, seeds: Tensor | None, dropout: float) -> Tensor:
    if seeds is None:
        return hidden
    threshold, gain = threshold_and_gain(dropout)
    indices = torch.arange(hidden[0].numel(), device=hidden.device).view(hidden.shape[1:])
    bits = _hash(indices * WEYL_STEP + _hash(seeds)[:, None, None])
    return (hidden * gain).masked_fill(bits >> 8 < threshold, 0)


def _hash(bits: Tensor) -> Tensor:
    bits = bits & _LOW_BITS
    bits = (bits ^ (bits >> 16)) * FIRST_FACTOR & _LOW_BITS
    bits = (bits ^ (bits >> 13)) * SECOND_FACTOR & _LOW_BITS
    return bits ^ (bits >> 16)
