"""What models share: their base class, the protocols of encoders, lengths and dropout masks."""

import collections
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from asr.support import defaults
from asr.support.stream_state import Shapes, StreamState

SizeT = TypeVar("SizeT", int, Tensor)
Augment = Callable[[Tensor], Tensor]  # Applies SpecAugment's masks to [batch, channels, frames].
WeightedOutputs = dict[str, tuple[float, Tensor]]  # Each loss term's weight and model output.
# Inductor's backward pass of a convolution is tied to one shape, and a recurrent layer cannot be
# traced. Both would only be handed to a library anyway.
_NOT_COMPILED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_FEATURE_SECONDS = 0.01
# An element is dropped if the top 24 bits of MurmurHash3's finaliser, over a Weyl sequence that
# starts at the hashed seed, are below the threshold.
WEYL_STEP, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35


class Model(nn.Module):
    """An encoder and a last linear layer, whose output for an utterance ignores its batch.

    The task chooses the width of that layer: CTC asks for one output a class. A subclass needs
    `forward` and `output_lengths`. The other methods have long names so that they do not hide a
    subclass's layers.
    """

    # If True, the model takes its lengths on the device and reads no value on the host, so that a
    # CUDA graph can replay its passes.
    replayable = False
    # If True, inference on a CPU in float32 skips the padding, so a batch may mix any lengths.
    runs_unpadded = False
    # If True, it has heard so much speech that quiet words beside loud ones do not mislead it.
    is_robust = False

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map [batch, bins, frames] to outputs [batch, frames', width] and their lengths.

        The lengths come back on the device that they came on. If they are on the host, nothing
        here waits for the device.
        """
        raise NotImplementedError

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """Convert numbers of feature frames to numbers of output frames."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """Return the repeated parts, which are the units of sharding and of recomputation."""
        return []

    def outputs_by_term(
        self, features: Tensor, lengths: Tensor, augment: Augment
    ) -> WeightedOutputs:
        """Run the trainer's forward pass. The output named "final" is the one that is decoded."""
        return {"final": (1.0, self(augment(features), lengths)[0])}

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        """Return the blocks that FSDP may gather in half precision."""
        return []

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        """Return the largest parts of each block that `torch.compile` handles well."""
        return [
            (part, "forward") for block in self.blocks() or [self] for part in compilable(block)
        ]

    def speed_warnings(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Say what in this model's shape makes it slow on this device."""
        return []


class Chunking:
    """The chunk sizes of a streaming model, in output frames. A size of 0 means full context."""

    def __init__(
        self,
        subsampling: int,
        chunk_seconds: Sequence[float],
        left_seconds: float,
        full_context_share: float,
    ) -> None:
        self.subsampling, self.frame_seconds = subsampling, subsampling * _FEATURE_SECONDS
        self.min_frames, self.max_frames = map(self.frames_in, chunk_seconds)
        self.default_frames = min(
            max(self.frames_in(defaults.CHUNK_SECONDS), self.min_frames), self.max_frames
        )
        self.left_frames = self.frames_in(left_seconds)
        self._full_context_share = full_context_share
        self.frames = 0  # The size in use. The task that owns the model sets it for each pass.

    def frames_in(self, seconds: float) -> int:
        return max(round(seconds / self.frame_seconds), 1)

    def draw(self, seed: int) -> int:
        """Draw the chunk size of one update. All ranks give the same seed."""
        rng = random.Random(seed)
        return (
            0
            if rng.random() < self._full_context_share
            else rng.randint(self.min_frames, self.max_frames)
        )


class StreamingEncoder(Protocol):
    """A model streams if it has these members, and its `chunking` is not None."""

    chunking: Chunking

    def chunk_outputs(self, features: Tensor, lengths: Tensor, state: StreamState) -> Tensor:
        """Run one chunk of a stream. Only the stream's last chunk may hold padding."""

    def state_shapes(self) -> Shapes:
        """Return the shapes that a stream keeps between chunks, without the batch's axis."""


class RawAudio(NamedTuple):
    """The input of a model whose encoder takes samples."""

    sample_rate: int
    normalise: bool
    steps: list[tuple[int, int]]  # The size and stride of each window on the way to its frames.
    width: int  # The width of the encoder's states.
    window_seconds: float | None = None  # The length that it pads each input to, if it has one.


class CachingEncoder(Protocol):
    """A model that takes `RawAudio` has a frozen part, whose states a cache can hold."""

    def cacheable_weights(self) -> dict[str, Tensor]:
        """Return the weights that the cached states depend on."""

    def cacheable_settings(self) -> list[str]:
        """Return whatever else decides the cached states."""

    def cacheable_states(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map audio [batch, 1, samples] to the states to cache, [batch, width, frames]."""

    def outputs_from_states(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Run the rest of the model on cached states."""

    def lengths_from_states(self, lengths: Tensor) -> Tensor:
        """Convert numbers of cached states to numbers of output frames."""


def compilable(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_list or any(isinstance(layer, _NOT_COMPILED) for layer in module.modules()):
        for child in module.children():
            yield from compilable(child)
    elif list(module.parameters()):
        yield module


def convolved_size(size: SizeT, kernel: int, stride: int) -> SizeT:
    """Return the size after a convolution that pads by `kernel // 2`."""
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


def with_new_tokens(rows: Tensor, old: Sequence[object], new: Sequence[object]) -> Tensor:
    """Give a layer with a row for each `old` token one for each `new` one. Further rows stay last.

    A new token gets the mean row. It scores the others' mean, and so changes no best path at first.
    """
    places = collections.defaultdict(list)  # Several tokens may write the same.
    for row, token in reversed(list(enumerate(old))):
        places[token].append(row)
    order = [places[token].pop() if places[token] else len(rows) for token in new]
    mean = rows[: len(old) + 1].mean(0, keepdim=True)
    return torch.cat([rows, mean])[[*order, *range(len(old), len(rows))]]


class Mask(NamedTuple):
    """A dropout mask, which is a hash of an utterance's seed and of each element's index in it.

    The backward pass computes it again. It depends neither on the padding nor on the batch.
    """

    rate: float = 0.0
    seeds: Tensor | None = None  # [batch], on the device.


NO_MASK = Mask()


def threshold_and_gain(rate: float) -> tuple[int, float]:
    return round(rate * 2**24), 1 / (1 - rate) if rate < 1 else 0.0
