"""A pretrained encoder of raw audio, under its own head or a new one."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import (
    Augment,
    compilable,
    lengths_or_full,
    with_new_tokens,
    zero_padding,
)
from asr.models.conformer import Conformer
from asr.models.conformer_layers import project
from asr.models.layers import Dropout
from asr.models.pretrained.adapters import add_bottlenecks, add_low_rank
from asr.models.pretrained.encoder import (
    AudioModel,
    Steps,
    attention_bias,
    first_of,
    first_top_block,
    lengths_after,
    within,
)
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.names import transducer_weights
from asr.models.recurrent import as_onnx, run_recurrent
from asr.support.errors import InputError


class Pretrained(AudioModel):
    """An encoder and a head over audio [batch, 1, samples], normalised as `architecture` says.

    `name` is where the encoder's weights come from; with None they are left for a state dict to
    fill. An encoder none of whose parameters needs a gradient runs without dropout. With
    `top_blocks`, all below those is frozen, and is the part that a cache can stand in for.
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
        top_blocks: int | None = None,
        **conformer_keys: Any,
    ) -> None:
        super().__init__()
        available = architecture.depth()
        depth = layer if isinstance(layer, int) else available
        if depth > available:
            raise InputError(f"model.layer is {depth}, and the encoder has {available}. Lower it.")
        if top_blocks and not architecture.encoder.resumes:
            raise InputError("model.top_blocks does not work with WavLM. Use optim.freeze.")
        self._first_top = first_top_block(depth, top_blocks)
        self._is_published = head == "published"
        with torch.random.fork_rng([]):  # The head starts alike, wherever the encoder comes from.
            source = architecture.build(dropout, name, with_head=self._is_published)
        self.encoder = architecture.encoder(architecture.stack_of(source), depth)
        self.replayable, self.runs_unpadded = self.encoder.replayable, self.encoder.runs_unpadded
        self.is_robust = self._is_published and architecture.has_pieces
        self.layer_weights = nn.Parameter(torch.zeros(depth + 1)) if layer == "weighted" else None
        widths = [self.encoder.width] + [2 * hidden_size] * (num_layers if head == "blstm" else 0)
        self.recurrent = nn.ModuleList(BLSTM(width, hidden_size) for width in widths[:-1])
        self.dropout = Dropout(dropout)
        self.length_adapter = LengthAdapter(source.base_model) if self._is_published else None
        self.conformer: ConformerHead | None = None
        if head == "conformer":
            sizes = self.encoder.width, output_size, hidden_size, num_layers
            self.conformer = ConformerHead(*sizes, dropout=dropout, **conformer_keys)
        elif self._is_published and architecture.transducer_keys():
            self.linear = source.encoder_projector
            # The task takes these away, since it owns the predictor and the joiner.
            self.published_transducer = name and transducer_weights(source)
        elif self._is_published:
            published = source.ctc_head if architecture.has_pieces else source.lm_head
            self.linear = _take_head(published, architecture.blank, output_size)
        else:
            self.linear = nn.Linear(widths[-1], output_size)
        if adapters:
            add_bottlenecks(self.encoder, self._first_top)
        if lora_rank:
            add_low_rank(self.encoder, lora_rank, self._first_top)
        if top_blocks:
            cached = self.cacheable_weights()
            for key, weight in self.encoder.named_parameters():
                weight.requires_grad_(weight.requires_grad and key not in cached)

    def forward(
        self, features: Tensor, lengths: Tensor | None = None, augment: Augment | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the model. `augment` masks the input of the first part that learns."""
        lengths = lengths_or_full(features, lengths)
        self._set_encoder_mode()
        masks_early = self._first_top is None and self._encoder_learns()
        encoded = self.cacheable_states(features, lengths, augment if masks_early else None)
        if augment and not masks_early:
            encoded = augment(encoded)
        lengths = self.encoder.output_lengths(lengths)
        return self.outputs_from_states(encoded, lengths), self.lengths_from_states(lengths)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._set_encoder_mode()
        return self

    def cacheable_settings(self) -> list[str]:
        if self._first_top is not None:
            return ["below the top blocks"]
        return ["as published"] if self._is_published else []

    def cacheable_weights(self) -> dict[str, Tensor]:
        above: tuple[str, ...] = ()
        if self._first_top is not None:
            numbers = range(self._first_top, len(self.encoder.layers))
            above = "last_norm.", *(f"layers.{number}." for number in numbers)
        return {k: v for k, v in self.encoder.state_dict().items() if not k.startswith(above)}

    def cacheable_states(
        self, audio: Tensor, lengths: Tensor, augment: Augment | None = None
    ) -> Tensor:
        """Return the input of the top blocks, or else the head's, as [batch, width, frames]."""
        states = self.encoder(audio, lengths, augment, self._first_top)
        return (self._head_input(states) if self._first_top is None else states[-1]).transpose(1, 2)

    def outputs_from_states(self, states: Tensor, lengths: Tensor) -> Tensor:
        lengths = lengths.to(states.device, non_blocking=True)
        hidden = zero_padding(states.transpose(1, 2), lengths, time_axis=1)
        if self._first_top is not None:
            self._set_encoder_mode()
            hidden = self._head_input([self.encoder.resume(hidden, lengths, self._first_top)])
            hidden = zero_padding(hidden, lengths, time_axis=1)
        return self._run_head(hidden, lengths)

    def outputs_from_embedded(self, hidden: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Run the rest of the model on the result of the encoder's `embed`, for an export."""
        states = self.encoder.transform(zero_padding(hidden, lengths, 1), within(hidden, lengths))
        hidden = zero_padding(self._head_input(states), lengths, 1)
        return self._run_head(hidden, lengths), self.lengths_from_states(lengths)

    def _run_head(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        if self.conformer:
            return self.conformer(self.dropout(hidden, lengths).transpose(1, 2), lengths)[0]
        if self.length_adapter:
            hidden = self.length_adapter(hidden, lengths)
            lengths = self.lengths_from_states(lengths)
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

    def _head_input(self, states: list[Tensor]) -> Tensor:
        """Choose among the layers' states. A new head gets them normalised, as they differ."""
        shape = [self.encoder.width]
        if self._is_published:
            return states[-1]
        if self.layer_weights is None:
            return F.layer_norm(states[-1], shape)
        normalised = torch.stack([F.layer_norm(state, shape) for state in states], -1)
        return (normalised * self.layer_weights.softmax(0)).sum(-1)

    def _set_encoder_mode(self) -> None:
        """Give dropout only to the part that learns, which may change while a run goes on."""
        learns = self.training and self._encoder_learns()
        modes = [(self.encoder, learns and self._first_top is None)]
        for part, mode in modes + [(top, learns) for top in self.encoder.layers[self._first_top :]]:
            if part.training != mode:  # Each pass comes here, and a walk takes milliseconds.
                part.train(mode)

    def _encoder_learns(self) -> bool:
        return any(weight.requires_grad for weight in self.encoder.parameters())

    def _head_blocks(self) -> list[nn.Module]:
        return self.conformer.blocks() if self.conformer else []


class BLSTM(nn.Module):
    """A bidirectional LSTM layer. It reverses each utterance, which is faster than packing."""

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
    """Joins each `factor` frames into one and projects it. It takes `Subsampling`'s arguments."""

    def __init__(self, input_size: int, _channels: int, width: int, factor: int, *_: bool) -> None:
        super().__init__()
        self.strides = (factor,)
        self.projection = nn.Linear(factor * input_size, width)
        self.norm = nn.LayerNorm(width)

    def forward(
        self, states: Tensor, lengths: Tensor, _state: None = None
    ) -> tuple[Tensor, torch.dtype]:
        """Stack and project [batch, width, frames], whose padding must be zeros."""
        (factor,), hidden = self.strides, states.transpose(1, 2)
        if factor > 1:
            count = (hidden.shape[1] + factor - 1) // factor
            hidden = F.pad(hidden, (0, 0, 0, count * factor - hidden.shape[1]))
            hidden = hidden.reshape(hidden.shape[0], count, self.projection.in_features)
        return project(hidden, self.projection, self.norm, (lengths + factor - 1) // factor)


class ConformerHead(Conformer):
    subsampling_class = FrameStacking


def _take_head(head: nn.Module, blank: int, num_classes: int) -> nn.Linear:
    """Copy a head with its blank last, as in our CTC, and rows for any new tokens before that."""
    weight, bias = (tensor.detach() for tensor in head.parameters())
    order = [*(row for row in range(len(bias)) if row != blank), blank]
    tokens = range(len(bias) - 1), range(num_classes - 1)
    copy = nn.Linear(weight.shape[1], num_classes)
    for parameter, rows in zip(copy.parameters(), [weight.flatten(1), bias]):
        parameter.detach().copy_(with_new_tokens(rows[order], *tokens))
    return copy


class LengthAdapter(nn.Module):
    """The strided layers that some models have between their encoder and their last layer."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.feed_forward = getattr(source, "intermediate_ffn", None)
        self.projection, self.layers = nn.Sequential(), nn.ModuleList()
        if adapter := getattr(source, "adapter", None):
            self.projection.extend(filter(None, [adapter.proj, adapter.proj_layer_norm]))
            self.layers = adapter.layers
        strided = [next(m for m in x.modules() if isinstance(m, nn.Conv1d)) for x in self.layers]
        self.steps: Steps = [
            (conv.kernel_size[0] - 2 * int(conv.padding[0]), conv.stride[0]) for conv in strided
        ]

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        if self.feed_forward:
            hidden = hidden + self.feed_forward(hidden) / 2
        hidden = self.projection(hidden)
        for layer, step in zip(self.layers, self.steps):
            shorter = lengths_after([step], lengths)
            hidden, lengths = _shorten(layer, hidden, lengths, shorter), shorter
        return hidden

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths_after(self.steps, lengths)


def _shorten(layer: Any, hidden: Tensor, lengths: Tensor, shorter: Tensor) -> Tensor:
    def gated(conv: nn.Module, inputs: Tensor) -> Tensor:
        return F.glu(conv(zero_padding(inputs, lengths, 1).transpose(1, 2)), 1).transpose(1, 2)

    if hasattr(layer, "conv"):  # This is wav2vec 2.0's layer. The rest handles w2v-BERT's.
        return gated(layer.conv, hidden)
    residual = gated(layer.residual_conv, layer.residual_layer_norm(hidden))
    hidden = gated(layer.self_attn_conv, layer.self_attn_layer_norm(hidden))
    bias = attention_bias(within(hidden, shorter)[:, None], hidden.dtype)
    attended = first_of(layer.self_attn(hidden, attention_mask=bias))
    hidden = residual + layer.self_attn_dropout(attended)
    return hidden + layer.ffn(layer.ffn_layer_norm(hidden))
