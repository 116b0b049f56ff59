"""The base classes of the pretrained families, and helpers that keep padding out of a pass."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from asr.models.base import Augment, Model, WeightedOutputs, zero_padding
from asr.support.errors import InputError

Steps = list[tuple[int, int]]  # The size and stride of each window. The windows do not pad.


class AudioModel(Model):
    """A model of raw audio. Its `forward` also takes `augment`, which masks frames inside it."""

    def outputs_by_term(
        self, features: Tensor, lengths: Tensor, augment: Augment
    ) -> WeightedOutputs:
        return {"final": (1.0, self(features, lengths, augment)[0])}


def first_top_block(depth: int, top_blocks: int | None) -> int | None:
    """Return the number of the first block that learns, or None if the blocks are not divided."""
    if (top_blocks or 0) > depth:
        raise InputError(f"model.top_blocks is {top_blocks}, and there are {depth}. Lower it.")
    return depth - top_blocks if top_blocks else None


class Encoder(nn.Module):
    """The first `depth` layers of a transformers model, under a forward pass of our own.

    The library's own passes take statistics over the padding, read their masks on the host, and
    drop layers at random, which would leave each rank with other unused parameters.
    """

    dropout_keys: ClassVar[tuple[str, ...]]  # The dropout rates' names in the family's config.
    takes_raw_samples: ClassVar[bool] = False  # If not, it computes its own spectra from them.
    replayable: ClassVar[bool] = True  # This means what `Model.replayable` does.
    unused_settings: ClassVar[dict[str, Any]] = {}  # Config values that omit what is never run.
    runs_unpadded: ClassVar[bool] = False  # This means what `Model.runs_unpadded` does.
    resumes: ClassVar[bool] = True  # If True, its upper layers can run without the lower ones.
    # The settings of the model's feature extractor that `embed` takes for granted.
    extractor_settings: ClassVar[dict[str, Any]] = {}
    layers: nn.ModuleList
    last_norm: nn.Module

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__()
        self.width: int = source.config.hidden_size
        self.steps = self.steps_of(source.config)

    @staticmethod
    def steps_of(config: Any) -> Steps:
        """Return the windows that lead from a number of samples to a number of frames."""
        raise NotImplementedError

    @staticmethod
    def depth_of(config: Any) -> int:
        return config.num_hidden_layers

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map zero-padded [batch, 1, samples] to [batch, frames, width], without positions."""
        raise NotImplementedError

    def before_layers(self, hidden: Tensor) -> Tensor:
        """Turn the zero-padded result of `embed` into the first layer's input."""
        return hidden

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        """Return `hidden` and the output of each layer in `span`. `is_audio` is [batch, frames]."""
        raise NotImplementedError

    def low_rank_parts(self) -> Iterable[nn.Module]:
        """Return the modules whose linear layers can take low-rank adapters."""
        return self.layers

    def forward(
        self,
        audio: Tensor,
        lengths: Tensor,
        augment: Augment | None = None,
        stop: int | None = None,
    ) -> list[Tensor]:
        """Map [batch, 1, samples] to the states of `transform`, each [batch, frames, width]."""
        lengths = lengths.to(audio.device, non_blocking=True)
        hidden = self.embed(zero_padding(audio, lengths, time_axis=2), lengths)
        if augment:
            hidden = augment(hidden.transpose(1, 2)).transpose(1, 2)
        lengths = self.output_lengths(lengths)
        return self.transform(zero_padding(hidden, lengths, 1), within(hidden, lengths), stop)

    def transform(self, hidden: Tensor, is_audio: Tensor, stop: int | None = None) -> list[Tensor]:
        """Return the first layer's input, and the output of each or of the first `stop` layers."""
        *inner, last = self.run_layers(self.before_layers(hidden), is_audio, slice(stop))
        return [*inner, self.last_norm(last) if stop is None else last]

    def resume(self, hidden: Tensor, lengths: Tensor, start: int) -> Tensor:
        """Map the output of the first `start` layers to that of the last one."""
        states = self.run_layers(hidden, within(hidden, lengths), slice(start, None))
        return self.last_norm(states[-1])

    def chain(self, hidden: Tensor, span: slice, **arguments: Any) -> list[Tensor]:
        """Run the layers in `span`, and give each of them `arguments`."""
        states = [hidden]
        for layer in list(self.layers)[span]:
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
