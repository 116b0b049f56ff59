"""Layers over channels-last tensors [batch, frames, ..., channels] that respect lengths."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models import fused_cpu
from asr.models.base import zero_padding


class Dropout(nn.Module):
    """Optional ReLU, then dropout."""

    def __init__(self, dropout: float, relu: bool = False) -> None:
        super().__init__()
        self.dropout, self.relu = dropout, relu

    def forward(self, hidden: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if dropout and _use_numba(hidden):
            return fused_cpu.drop(hidden, dropout, self.relu)
        return F.dropout(hidden.relu() if self.relu else hidden, dropout)


class DropoutNorm(nn.Module):
    """Optional ReLU, dropout, optional residual, then affine instance norm, in float32.

    Each channel is normalised over its utterance's own frames. Padding comes out as zeros, which
    is what the next convolution would see beyond the end of that utterance alone.
    """

    def __init__(self, channels: int, dropout: float, relu: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.dropout = dropout
        self.relu = relu

    def forward(self, hidden: Tensor, lengths: Tensor, residual: Tensor | None = None) -> Tensor:
        """`lengths` is on the device of `hidden`."""
        dropout = self.dropout if self.training else 0.0
        counts = lengths * math.prod(hidden.shape[2:-1])
        if _use_numba(hidden):
            return fused_cpu.dropout_norm(
                hidden, residual, counts, self.weight, self.bias, self.relu, dropout
            )
        hidden = F.dropout(hidden.relu() if self.relu else hidden, dropout).to(self.weight.dtype)
        if residual is not None:
            hidden = hidden + residual
        axes = tuple(range(1, hidden.dim() - 1))
        counts = counts.clamp_min(1).view(-1, *[1] * (hidden.dim() - 1))
        mean = zero_padding(hidden, lengths, 1).sum(axes, keepdim=True) / counts
        centred = zero_padding(hidden - mean, lengths, 1)
        variance = centred.square().sum(axes, keepdim=True) / counts
        scale = self.weight * (variance + fused_cpu.EPSILON).rsqrt()
        return zero_padding(torch.addcmul(self.bias, centred, scale), lengths, 1)


def convolve(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, int], groups: int = 1
) -> Tensor:
    """Convolve [batch, frames, height, channels] with [out, in, kernel frames, kernel height].

    Channels-last is the native layout of oneDNN and of tensor cores, and that of the linear layers
    in between, so the permutations here move no data.
    """
    padding = (weight.shape[2] // 2, weight.shape[3] // 2)
    mixed = F.conv2d(hidden.permute(0, 3, 1, 2), weight, bias, stride, padding, groups=groups)
    return mixed.permute(0, 2, 3, 1)


def _use_numba(hidden: Tensor) -> bool:
    # A compiler or tracer must see PyTorch operations, and fuses them itself.
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not traced and hidden.is_cpu and hidden.dtype != torch.float64
