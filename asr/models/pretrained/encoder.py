"""The base class of the encoder families, and helpers that keep padding out of their passes."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from asr.models.base import Augment, zero_padding

Steps = list[tuple[int, int]]  # The size and stride of each window. The windows do not pad.


class Encoder(nn.Module):
    """The first `depth` layers of a transformers model, under a forward pass of our own.

    The library's own passes take statistics over the padding, read their masks on the host, and
    drop layers at random, which would leave each rank with other unused parameters.
    """

    dropout_keys: ClassVar[tuple[str, ...]]  # The dropout rates' names in the family's config.
    takes_raw_samples: ClassVar[bool] = False  # If not, it computes its own spectra from them.
    replayable: ClassVar[bool] = True  # This means what `Model.replayable` does.
    unused_settings: ClassVar[dict[str, Any]] = {}  # Config values that omit what is never run.
    layers: nn.ModuleList

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__()
        self.width: int = source.config.hidden_size
        self.steps = self.steps_of(source.config)

    @staticmethod
    def steps_of(config: Any) -> Steps:
        """Return the windows that lead from a number of samples to a number of frames."""
        raise NotImplementedError

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map zero-padded [batch, 1, samples] to [batch, frames, width], without positions."""
        raise NotImplementedError

    def transform(self, hidden: Tensor, is_audio: Tensor) -> list[Tensor]:
        """Return the first layer's input and each one's output. `is_audio` is [batch, frames]."""
        raise NotImplementedError

    def low_rank_parts(self) -> Iterable[nn.Module]:
        """Return the modules whose linear layers can take low-rank adapters."""
        return self.layers

    def forward(
        self, audio: Tensor, lengths: Tensor, augment: Augment | None = None
    ) -> list[Tensor]:
        """Map [batch, 1, samples] to the states of `transform`, each [batch, frames, width]."""
        lengths = lengths.to(audio.device, non_blocking=True)
        hidden = self.embed(zero_padding(audio, lengths, time_axis=2), lengths)
        if augment:
            hidden = augment(hidden.transpose(1, 2)).transpose(1, 2)
        lengths = self.output_lengths(lengths)
        return self.transform(zero_padding(hidden, lengths, 1), within(hidden, lengths))

    def run_layers(self, start: Tensor, **arguments: Any) -> list[Tensor]:
        """Return `start` and each layer's output. Every layer gets `arguments`."""
        states = [start]
        for layer in self.layers:
            states.append(first_of(layer(states[-1], **arguments)))
        return states

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths_after(self.steps, lengths)


def lengths_after(steps: Steps, lengths: Tensor) -> Tensor:
    for size, stride in steps:
        lengths = (lengths - size) // stride + 1
    return lengths


def within(hidden: Tensor, lengths: Tensor) -> Tensor:
    """Mark the frames of [batch, frames, ...] that are not padding, as [batch, frames]."""
    return torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]


def attention_bias(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a mask [batch, queries or 1, keys] into the bias that every head adds to its scores."""
    return torch.zeros_like(is_visible, dtype=dtype).masked_fill(~is_visible, -1e4)[:, None]


def first_of(result: Any) -> Tensor:
    """Unwrap the tuple that some layers return, depending on family and library version."""
    return result[0] if isinstance(result, tuple) else result
