"""What the trainer asks of a model, and the arithmetic of lengths."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from asr.models.chunking import Chunking
from asr.support.past import Past, Shapes

SizeT = TypeVar("SizeT", int, Tensor)
Augment = Callable[[Tensor], Tensor]  # SpecAugment's masks, on [batch, channels, frames].
LossTerms = dict[str, tuple[float, Tensor]]  # Each term's weight in the loss, and its emissions.

# Inductor's backward pass of a convolution is tied to one shape, and a recurrent layer cannot be
# traced. Both would only be handed to a library anyway.
_NOT_COMPILED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)


class RawAudio(NamedTuple):
    """The input of a model whose encoder takes samples."""

    sample_rate: int
    normalise: bool
    steps: list[tuple[int, int]]  # The size and stride of each window on the way to its frames.
    width: int  # Of the encoder's states.


class Model(nn.Module):
    """A model whose emissions for an utterance do not depend on the rest of its batch.

    It needs `forward` and `output_lengths`. The other methods' names are long because they would
    hide a subclass's layers of the same name.
    """

    chunking: Chunking | None = None  # Of a model that can stream.
    # Whether it takes its lengths on the device and reads no value on the host, so that a CUDA
    # graph can replay its passes.
    replayable = False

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

    def emissions_by_term(self, features: Tensor, lengths: Tensor, augment: Augment) -> LossTerms:
        """The trainer's forward pass. The emissions of the term "final" are decoded."""
        return {"final": (1.0, self(augment(features), lengths)[0])}

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        """The blocks that FSDP may gather in half precision."""
        return []

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        """For `torch.compile`: the largest parts of each block that it handles well."""
        return [
            (part, "forward") for block in self.blocks() or [self] for part in compilable(block)
        ]

    def speed_warnings(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        """What in this model's shape makes it slow there."""
        return []

    def emissions_of_chunk(self, features: Tensor, lengths: Tensor, past: Past) -> Tensor:
        """Of a model with `chunking`: a stream's step. Only the last chunk may hold padding."""
        raise NotImplementedError

    def past_shapes(self) -> Shapes:
        """What that step keeps, without the batch's axis."""
        raise NotImplementedError

    def cacheable_part(self) -> nn.Module:
        """Of a model that takes `RawAudio`: the encoder, whose states a cache can hold."""
        raise NotImplementedError

    def cacheable_settings(self) -> list[str]:
        """What decides those states beside its weights."""
        return []

    def cacheable_states(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """[batch, 1, samples] to those states, [batch, width, frames]."""
        raise NotImplementedError

    def emissions_from_states(self, states: Tensor, lengths: Tensor) -> Tensor:
        raise NotImplementedError

    def lengths_from_states(self, lengths: Tensor) -> Tensor:
        """The number of emission frames for each number of states."""
        return lengths


def compilable(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_list or any(isinstance(layer, _NOT_COMPILED) for layer in module.modules()):
        for child in module.children():
            yield from compilable(child)
    elif list(module.parameters()):
        yield module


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


def with_new_classes(rows: Tensor, places: list[int], num_classes: int) -> Tensor:
    """A last layer's weight or bias with its tokens' rows at these places, and its blank's last.

    A new class gets the mean row. It scores the others' mean, and so changes no best path at first.
    """
    result = rows.mean(0).expand(num_classes, *rows.shape[1:]).clone()
    result[[*places, -1]] = rows
    return result
