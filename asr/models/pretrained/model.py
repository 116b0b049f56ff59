"""A pretrained encoder of raw audio, under its own head or a new one."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import (
    Augment,
    Model,
    WeightedOutputs,
    compilable,
    lengths_or_full,
    zero_padding,
)
from asr.models.conformer import Conformer
from asr.models.conformer_layers import project
from asr.models.layers import Dropout
from asr.models.pretrained.adapters import add_bottlenecks, add_low_rank
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.published import LengthAdapter, take_head
from asr.models.recurrent import as_onnx, run_recurrent
from asr.support.errors import InputError


class Pretrained(Model):
    """Its input is audio [batch, 1, samples], normalised as its `architecture` says.

    `name` is where the encoder's weights come from; with None they are random, for a state dict
    to fill. An encoder none of whose parameters needs a gradient runs without dropout.
    """

    def __init__(
        self,
        architecture: Architecture,
        name: str | None,
        output_size: int,
        layer: int | str = "last",
        head: str = "linear",
        hidden_size: int = 256,
        num_layers: int = 2,
        dropout: float = 0.1,
        lora_rank: int | None = None,
        adapters: bool = False,
        **conformer_keys: Any,
    ) -> None:
        super().__init__()
        available = architecture.config().num_hidden_layers
        depth = layer if isinstance(layer, int) else available
        if depth > available:
            raise InputError(f"model.layer is {depth}, and the encoder has {available}. Lower it.")
        with torch.random.fork_rng([]):  # The head starts alike, wherever the encoder comes from.
            source = architecture.build(dropout, name, with_head=head == "published")
        self.encoder = architecture.encoder(source.base_model, depth)
        self.replayable = self.encoder.replayable
        self.layer_weights = nn.Parameter(torch.zeros(depth + 1)) if layer == "weighted" else None
        widths = [self.encoder.width] + [2 * hidden_size] * (num_layers if head == "blstm" else 0)
        self.recurrent = nn.ModuleList(BLSTM(width, hidden_size) for width in widths[:-1])
        self.dropout = Dropout(dropout)
        self.length_adapter = LengthAdapter(source.base_model) if head == "published" else None
        self.conformer: ConformerHead | None = None
        if head == "conformer":
            sizes = self.encoder.width, output_size, hidden_size, num_layers
            self.conformer = ConformerHead(*sizes, dropout=dropout, **conformer_keys)
        elif head == "published":
            self.linear = take_head(source.lm_head, architecture.blank, output_size)
        else:
            self.linear = nn.Linear(widths[-1], output_size)
        if adapters:
            add_bottlenecks(self.encoder)
        if lora_rank:
            add_low_rank(self.encoder, lora_rank)

    def forward(
        self, features: Tensor, lengths: Tensor | None = None, augment: Augment | None = None
    ) -> tuple[Tensor, Tensor]:
        """`augment` masks the input of the first part that learns."""
        lengths = lengths_or_full(features, lengths)
        learns = self._encoder_learns()
        self.encoder.train(self.training and learns)
        encoded = self.cacheable_states(features, lengths, augment if learns else None)
        if augment and not learns:
            encoded = augment(encoded)
        lengths = self.encoder.output_lengths(lengths)
        return self.outputs_from_states(encoded, lengths), self.lengths_from_states(lengths)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and self._encoder_learns())
        return self

    def outputs_by_term(
        self, features: Tensor, lengths: Tensor, augment: Augment
    ) -> WeightedOutputs:
        return {"final": (1.0, self(features, lengths, augment)[0])}

    def cacheable_settings(self) -> list[str]:
        return ["as published"] if self.length_adapter else []

    def cacheable_states(
        self, audio: Tensor, lengths: Tensor, augment: Augment | None = None
    ) -> Tensor:
        """What the head reads, [batch, width, frames]. Layers differ in scale, hence the norm."""
        states = self.encoder(audio, lengths, augment)
        shape = [self.encoder.width]
        if self.length_adapter:
            return states[-1].transpose(1, 2)
        if self.layer_weights is None:
            return F.layer_norm(states[-1], shape).transpose(1, 2)
        normalised = torch.stack([F.layer_norm(state, shape) for state in states], -1)
        return (normalised * self.layer_weights.softmax(0)).sum(-1).transpose(1, 2)

    def outputs_from_states(self, states: Tensor, lengths: Tensor) -> Tensor:
        lengths = lengths.to(states.device, non_blocking=True)
        hidden = zero_padding(states.transpose(1, 2), lengths, time_axis=1)
        if self.conformer:
            return self.conformer(self.dropout(hidden, lengths).transpose(1, 2), lengths)[0]
        if self.length_adapter:
            hidden, lengths = (
                self.length_adapter(hidden, lengths),
                self.lengths_from_states(lengths),
            )
        for layer in self.recurrent:
            hidden = layer(self.dropout(hidden, lengths), lengths)
        return self.linear(self.dropout(hidden, lengths))

    def lengths_from_states(self, lengths: Tensor) -> Tensor:
        shortening = self.conformer or self.length_adapter
        return shortening.output_lengths(lengths) if shortening else lengths

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.lengths_from_states(self.encoder.output_lengths(lengths))

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder.layers, *self._head_blocks()]

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        # The encoder has PyTorch's layer norm, which on a CPU refuses half weights.
        return self.blocks() if device.type == "cuda" else self._head_blocks()

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        parts = [part for layer in self.encoder.layers for part in compilable(layer)]
        return [(part, "forward") for part in [*parts, *self._head_blocks()]]

    def speed_warnings(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        warnings = self.conformer.speed_warnings(device, dtype) if self.conformer else []
        return [warning.replace("model.width", "model.hidden_size") for warning in warnings]

    def _encoder_learns(self) -> bool:
        return any(weight.requires_grad for weight in self.encoder.parameters())

    def _head_blocks(self) -> list[nn.Module]:
        return self.conformer.blocks() if self.conformer else []


class BLSTM(nn.Module):
    """One layer. Reversing each utterance within its length is faster than packing the batch."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.backwards = nn.LSTM(input_size, hidden_size, batch_first=True)

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        mirror = torch.where(frames < lengths[:, None], lengths[:, None] - 1 - frames, frames)

        def reverse(values: Tensor) -> Tensor:
            return values.gather(1, mirror[..., None].expand_as(values))

        def run(layer: nn.LSTM, inputs: Tensor) -> Tensor:
            if torch.compiler.is_exporting():
                return as_onnx(layer, inputs, lengths)
            return run_recurrent(layer, inputs)[0]

        forwards = run(self.forwards, hidden)
        return torch.cat([forwards, reverse(run(self.backwards, reverse(hidden)))], 2)


class FrameStacking(nn.Module):
    """Joins each `factor` frames into one, and projects that."""

    def __init__(self, input_size: int, width: int, factor: int) -> None:
        super().__init__()
        self.strides = (factor,)
        self.projection = nn.Linear(factor * input_size, width)
        self.norm = nn.LayerNorm(width)

    def forward(
        self, states: Tensor, lengths: Tensor, _past: None = None
    ) -> tuple[Tensor, torch.dtype]:
        """The padding of `states`, [batch, width, frames], must be zeros."""
        (factor,), hidden = self.strides, states.transpose(1, 2)
        if factor > 1:
            count = (hidden.shape[1] + factor - 1) // factor
            hidden = F.pad(hidden, (0, 0, 0, count * factor - hidden.shape[1]))
            hidden = hidden.reshape(hidden.shape[0], count, self.projection.in_features)
        return project(hidden, self.projection, self.norm, (lengths + factor - 1) // factor)


class ConformerHead(Conformer):
    @staticmethod
    def _make_subsampling(
        bins: int, channels: int, width: int, factor: int, depthwise: bool
    ) -> nn.Module:
        return FrameStacking(bins, width, factor)
