"""What each family of encoders provides, to be run so that it never sees padding."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from asr.models.base import Augment, zero_padding

Steps = list[tuple[int, int]]  # Of windows that do not pad: each one's size and stride.


class Encoder(nn.Module):
    """The first `depth` layers of a transformers model, under a forward pass of our own.

    The library's own passes take statistics over the padding, read their masks on the host, and
    drop layers at random, which would leave each rank with other unused parameters.
    """

    dropout_keys: ClassVar[tuple[str, ...]]  # In the family's config.
    takes_raw_samples: ClassVar[bool] = False  # If not, it computes its own spectra from them.
    replayable: ClassVar[bool] = True  # As a `Model`'s.
    layers: nn.ModuleList

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__()
        self.width: int = source.config.hidden_size
        self.steps = self.steps_of(source.config)

    @staticmethod
    def steps_of(config: Any) -> Steps:
        """What leads from a number of samples to a number of frames."""
        raise NotImplementedError

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """[batch, 1, samples] with silent padding to [batch, frames, width], without positions."""
        raise NotImplementedError

    def transform(self, hidden: Tensor, is_audio: Tensor) -> list[Tensor]:
        """The first layer's input and each layer's output. `is_audio` is [batch, frames]."""
        raise NotImplementedError

    def low_rank_parts(self) -> Iterable[nn.Module]:
        """The modules whose linear layers can take low-rank adapters."""
        return self.layers

    def forward(
        self, audio: Tensor, lengths: Tensor, augment: Augment | None = None
    ) -> list[Tensor]:
        """[batch, 1, samples] to the states that `transform` gives, [batch, frames, width]."""
        lengths = lengths.to(audio.device, non_blocking=True)
        hidden = self.embed(zero_padding(audio, lengths, time_axis=2), lengths)
        if augment:
            hidden = augment(hidden.transpose(1, 2)).transpose(1, 2)
        lengths = self.output_lengths(lengths)
        return self.transform(zero_padding(hidden, lengths, time_axis=1), within(hidden, lengths))

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths_after(self.steps, lengths)


def lengths_after(steps: Steps, lengths: Tensor) -> Tensor:
    for size, stride in steps:
        lengths = (lengths - size) // stride + 1
    return lengths


def within(hidden: Tensor, lengths: Tensor) -> Tensor:
    """[batch, frames]: which frames of [batch, frames, ...] are not padding."""
    return torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]


def attention_bias(is_heard: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch, queries or 1, keys] to what every head adds to its scores."""
    return torch.zeros_like(is_heard, dtype=dtype).masked_fill(~is_heard, -1e4)[:, None]


def first_of(result: Any) -> Tensor:
    """Some layers give a tuple, depending on the family and on the library's version."""
    return result[0] if isinstance(result, tuple) else result
