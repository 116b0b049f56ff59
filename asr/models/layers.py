"""Layers over channels-last tensors [batch, frames, ..., channels] that respect lengths."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models import kernels
from asr.models.base import NO_MASK, Mask
from asr.support.native import gpu


@dataclass
class DropoutKeys:
    """The dropout keys of a training pass. A task fills them, and its dropout layers read them."""

    keys: Tensor | None = None  # [batch]: an utterance's masks follow from its key.
    num_drawn: int = 0  # The masks that this pass has drawn so far.

    @contextlib.contextmanager
    def using(self, keys: Tensor | None) -> Iterator[None]:
        self.keys, self.num_drawn = keys, 0
        try:
            yield
        finally:
            self.keys = None


class Dropout(nn.Module):
    """Dropout over [batch, frames, channels], which also zeroes the padding in training."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate, self.source = rate, DropoutKeys()

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        (mask,) = self.draw(1, hidden)
        return kernels.activate(hidden, None, lengths, "none", mask) if mask.rate else hidden

    def draw(self, count: int, hidden: Tensor) -> list[Mask]:
        """Draw independent masks for the utterances of `hidden`, for fused layers to apply."""
        if not (self.training and self.rate):
            return [NO_MASK] * count
        source, device = self.source, hidden.device
        # A user's model may run one of our layers on other rows than the batch's.
        if source.keys is not None and len(source.keys) == len(hidden):
            numbers = torch.arange(source.num_drawn, source.num_drawn + count, device=device)
            seeds = source.keys + numbers[:, None]
            source.num_drawn += count
        else:
            seeds = torch.randint(2**32, (count, len(hidden)), device=device)
        return [Mask(self.rate, row) for row in seeds.unbind()]


class DropoutNorm(nn.Module):
    """Applies optional bias and ReLU, dropout, an optional residual, then affine instance norm.

    Each channel is normalised over its utterance's own frames. Padding comes out as zeros, which
    is what the next convolution would see beyond the end of that utterance alone.
    """

    def __init__(self, channels: int, relu: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.relu = relu

    def forward(
        self,
        hidden: Tensor,
        counts: Tensor,
        mask: Mask,
        residual: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Normalise each utterance over its first `counts` rows, which are frames times height."""
        residual = None if residual is None else residual.flatten(1, -2)
        rows = hidden.flatten(1, -2)
        normed = kernels.instance_norm(rows, bias, residual, self, counts, self.relu, mask)
        return normed.view_as(hidden)


def convolve(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, int],
    time_padding: int | None = None,
) -> Tensor:
    """Convolve [batch, frames, height, channels] with [out, in, kernel frames, kernel height].

    Channels-last is the native layout of oneDNN and of tensor cores, and that of the linear layers
    in between, so the permutations here move no data.
    """
    padding = (weight.shape[2] // 2 if time_padding is None else time_padding, weight.shape[3] // 2)
    is_depthwise = weight.shape[1:] == (1, 3, 3) and hidden.shape[3] in (1, weight.shape[0])
    if is_depthwise and gpu.takes_triton(hidden) and hidden.dtype != torch.float64:
        return kernels.depthwise(hidden, weight.squeeze(1), bias, stride, padding[0])
    if weight.shape[1] == 1:  # Or the gradient's stride on that axis differs, and DDP warns of it.
        weight = weight.squeeze(1).unsqueeze(1)
    planes, groups = hidden.permute(0, 3, 1, 2), hidden.shape[3] // weight.shape[1]
    return F.conv2d(planes, weight, bias, stride, padding, groups=groups).permute(0, 2, 3, 1)


def cast_together(weights: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Cast all weights in one launch, and their gradients in one. Autocast takes one for each."""
    if weights[0].dtype == dtype or torch.compiler.is_compiling():
        return [weight.to(dtype) for weight in weights]
    return _CastTogether.apply(dtype, *weights)


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype, copies = weights[0].dtype, _copies(weights, dtype)
        ctx.mark_non_differentiable(*(c for c, w in zip(copies, weights) if not w.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_copies(gradients, ctx.dtype)


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return tuple(copies)
