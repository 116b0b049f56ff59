"""What the trainer asks of a model, and the arithmetic of lengths."""

from typing import TypeVar

import torch
from torch import Tensor, nn

SizeT = TypeVar("SizeT", int, Tensor)


class Model(nn.Module):
    """A model whose emissions for an utterance do not depend on the rest of its batch."""

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map [batch, bins, frames] to emissions [batch, frames', classes] and their lengths.

        The lengths come back on the device that they came on. Keep them on the host, and nothing
        here waits for the device.
        """
        raise NotImplementedError

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """The number of emission frames for each number of feature frames."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """The repeated parts: the units of parameter sharding and of activation checkpointing."""
        return []


def convolved_size(size: SizeT, kernel: int, stride: int) -> SizeT:
    """The size after a convolution that pads by `kernel // 2`."""
    return (size + 2 * (kernel // 2) - kernel) // stride + 1


def lengths_or_full(features: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return torch.full((features.shape[0],), features.shape[-1])
    return torch.as_tensor(lengths)


def zero_padding(hidden: Tensor, lengths: Tensor, time_axis: int) -> Tensor:
    """Zero the frames past each length. This fills rather than multiplies: padding may be NaN."""
    frames = torch.arange(hidden.shape[time_axis], device=hidden.device)
    padding = frames >= lengths.to(hidden.device, non_blocking=True)[:, None]
    shape = [1] * hidden.dim()
    shape[0], shape[time_axis] = padding.shape
    return hidden.masked_fill(padding.view(shape), 0)
