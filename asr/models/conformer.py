"""The conformer (Gulati et al., 2020), with rotary positions and no statistics over the batch."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from asr.models.base import (
    Augment,
    Chunking,
    Model,
    WeightedOutputs,
    convolved_size,
    lengths_or_full,
)
from asr.models.conformer_layers import ConformerBlock, Subsampling
from asr.models.layers import Dropout
from asr.support.stream_state import Shapes, StreamState

_HEAD_BYTES = 16  # The memory-efficient attention needs a multiple of this.
_MASKED = -3e4  # A score whose weight is exactly zero, and which is finite even in fp16.


class Conformer(Model):
    """A conformer whose `intermediate_layers` share the last layer (Lee and Watanabe, 2021).

    With `self_conditioning`, the next block gets their predictions (Nozaki and Komatsu, 2021).

    With `streaming`, a training pass has either full context or chunks of a size from the range
    `chunk_seconds` (Zhang et al., 2020). A frame attends to its chunk and `left_seconds` before.
    """

    replayable = True
    chunking: Chunking | None = None
    subsampling_class: ClassVar[Any] = Subsampling

    def __init__(
        self,
        input_size: int,
        output_size: int,
        width: int = 256,
        num_layers: int = 12,
        num_heads: int = 4,
        expansion: int = 4,
        kernel_size: int = 31,
        subsampling: int = 4,
        subsampling_channels: int = 64,
        dropout: float = 0.1,
        intermediate_layers: Sequence[int] = (),
        intermediate_weight: float = 0.3,
        self_conditioning: bool = False,
        streaming: bool = False,
        chunk_seconds: Sequence[float] = (0.16, 1.28),
        left_seconds: float = 2.56,
        full_context_share: float = 0.5,
        depthwise_subsampling: bool = False,
    ) -> None:
        super().__init__()
        if width % (2 * num_heads) or kernel_size % 2 == 0:
            raise ValueError("width must be a multiple of 2 * num_heads, and kernel_size odd.")
        if self_conditioning and not intermediate_layers:
            raise ValueError("self_conditioning needs intermediate_layers.")
        self.head_size = width // num_heads
        self.intermediate_layers = set(intermediate_layers)
        self.intermediate_weight = intermediate_weight if intermediate_layers else 0.0
        self.subsampling = self.subsampling_class(
            input_size, subsampling_channels, width, subsampling, depthwise_subsampling
        )
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(
            ConformerBlock(width, num_heads, expansion, kernel_size) for _ in range(num_layers)
        )
        self.linear = nn.Linear(width, output_size)
        self.conditioning = nn.Linear(output_size, width) if self_conditioning else None
        if streaming:
            self.subsampling.causal = True
            self.chunking = Chunking(subsampling, chunk_seconds, left_seconds, full_context_share)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        lengths = lengths_or_full(features, lengths)
        hidden = self._encode(features, lengths)[-1].to(features.dtype)
        return self.linear(hidden), self.output_lengths(lengths)

    def outputs_by_term(
        self, features: Tensor, lengths: Tensor, augment: Augment
    ) -> WeightedOutputs:
        if not (self.training and self.intermediate_layers):
            return super().outputs_by_term(features, lengths, augment)
        *inner, last = map(self.linear, self._encode(augment(features), lengths))
        terms = {"final": (1 - self.intermediate_weight, last)}
        for number, emissions in zip(sorted(self.intermediate_layers), inner):
            terms[f"intermediate_{number}"] = self.intermediate_weight / len(inner), emissions
        return terms

    def output_lengths(self, lengths: Tensor) -> Tensor:
        for stride in self.subsampling.strides:
            lengths = convolved_size(lengths, 3, stride)
        return lengths

    def chunk_outputs(self, features: Tensor, lengths: Tensor, state: StreamState) -> Tensor:
        return self.linear(self._encode(features, lengths, state)[-1])

    def state_shapes(self) -> Shapes:
        assert self.chunking
        left = self.chunking.left_frames
        blocks: list[Any] = self.blocks()
        block_shapes = [shape for block in blocks for shape in block.state_shapes(left)]
        return [*self.subsampling.state_shapes, (left,), *block_shapes]

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        return list(self.layers)

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        # The convolution is a fused layer, so a block compiles whole.
        return [(block, "forward") for block in self.layers]

    def speed_warnings(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        if device.type != "cuda" or self.head_size * dtype.itemsize % _HEAD_BYTES == 0:
            return []
        return [
            f"Attention heads of width {self.head_size} reach none of a GPU's fused kernels, so "
            "they are slow and take memory quadratic in the length. Make model.width / "
            f"model.num_heads a multiple of {_HEAD_BYTES // 2}."
        ]

    def _encode(
        self, features: Tensor, lengths: Tensor, state: StreamState | None = None
    ) -> list[Tensor]:
        """Return the outputs of the intermediate blocks and of the last one."""
        lengths = lengths.to(features.device, torch.long, non_blocking=True)
        hidden, dtype = self.subsampling(features, lengths, state)
        lengths = self.output_lengths(lengths)
        hidden = self.dropout(hidden, lengths)
        chunking = self.chunking
        chunk_frames, left_frames = (chunking.frames, chunking.left_frames) if chunking else (0, 0)
        if state:  # The keys are the kept frames, all masked at a stream's start, then the chunk.
            is_audio = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
            is_visible = state.prepend_kept(is_audio.to(hidden.dtype))
            attention_bias = (1 - is_visible)[:, None, None] * _MASKED
        else:
            attention_bias = _attention_bias(hidden, lengths, dtype, chunk_frames, left_frames)
        rotary_angles = _rotary_angles(hidden, attention_bias.shape[-1], self.head_size)
        size = ConformerBlock.num_masks
        masks, outputs = self.dropout.draw(size * len(self.layers), hidden), []
        for number, block in enumerate(self.layers, 1):
            block_masks = masks[(number - 1) * size :][:size]
            hidden = block(
                hidden, lengths, attention_bias, rotary_angles, block_masks, chunk_frames, state
            )
            if number in self.intermediate_layers or number == len(self.layers):
                outputs.append(hidden)
            if number in self.intermediate_layers and self.conditioning:
                hidden = hidden + self.conditioning(self.linear(hidden).softmax(-1))
        return outputs


def _attention_bias(
    hidden: Tensor, lengths: Tensor, dtype: torch.dtype, chunk_frames: int, left_frames: int
) -> Tensor:
    """Return the mask that attention adds to its scores, [batch, 1, 1 or frames, frames].

    A GPU's fused attention wants rows that start at multiples of 16, or each layer pads them anew.
    """
    frames = hidden.shape[1]
    keys = torch.arange((frames + 15) // 16 * 16, device=hidden.device)
    is_masked = keys >= lengths.clamp_min(1)[:, None, None, None]
    if chunk_frames:
        starts = keys[:frames, None] // chunk_frames * chunk_frames
        is_masked = is_masked | (keys < starts - left_frames) | (keys >= starts + chunk_frames)
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill(is_masked, _MASKED)[..., :frames]


def _rotary_angles(hidden: Tensor, num_frames: int, head_size: int) -> Tensor:
    """Return the cosines and sines of each frame's angles, [frames, head size]."""
    frames = torch.arange(num_frames, device=hidden.device)
    pairs = torch.arange(0, head_size, 2, device=hidden.device).to(hidden.dtype)
    angles = frames[:, None] * 10_000 ** (-pairs / head_size)
    return torch.cat([angles.cos(), angles.sin()], 1)
