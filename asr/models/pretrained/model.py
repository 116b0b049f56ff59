"""A pretrained encoder of raw audio, under a linear or BLSTM head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import Augment, LossTerms, Model, lengths_or_full, zero_padding
from asr.models.layers import Dropout
from asr.models.pretrained.encoder import Encoder
from asr.models.pretrained.hub import Architecture
from asr.models.recurrent import run_recurrent
from asr.support.errors import InputError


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

        forwards = run_recurrent(self.forwards, hidden)[0]
        return torch.cat([forwards, reverse(run_recurrent(self.backwards, reverse(hidden))[0])], 2)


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
    ) -> None:
        super().__init__()
        available = architecture.config().num_hidden_layers
        depth = layer if isinstance(layer, int) else available
        if depth > available:
            raise InputError(f"model.layer is {depth}, and the encoder has {available}. Lower it.")
        with torch.random.fork_rng([]):  # The head starts alike, wherever the encoder comes from.
            self.encoder = Encoder(architecture.build(dropout, name), depth)
        self.layer_weights = nn.Parameter(torch.zeros(depth + 1)) if layer == "weighted" else None
        widths = [self.encoder.width] + [2 * hidden_size] * (num_layers if head == "blstm" else 0)
        self.recurrent = nn.ModuleList(BLSTM(width, hidden_size) for width in widths[:-1])
        self.dropout = Dropout(dropout)
        self.linear = nn.Linear(widths[-1], output_size)

    def forward(
        self, features: Tensor, lengths: Tensor | None = None, augment: Augment | None = None
    ) -> tuple[Tensor, Tensor]:
        """`augment` masks the input of the first part that learns."""
        lengths = lengths_or_full(features, lengths)
        learns = any(weight.requires_grad for weight in self.encoder.parameters())
        self.encoder.train(self.training and learns)
        encoded = self.cacheable_states(features, lengths, augment if learns else None)
        if augment and not learns:
            encoded = augment(encoded)
        lengths = self.output_lengths(lengths)
        return self.emissions_from_states(encoded, lengths), lengths

    def emissions_by_term(self, features: Tensor, lengths: Tensor, augment: Augment) -> LossTerms:
        return {"final": (1.0, self(features, lengths, augment)[0])}

    def cacheable_part(self) -> nn.Module:
        return self.encoder

    def cacheable_states(
        self, audio: Tensor, lengths: Tensor, augment: Augment | None = None
    ) -> Tensor:
        """What the head reads, [batch, width, frames]. Layers differ in scale, hence the norm."""
        states = self.encoder(audio, lengths, augment)
        shape = [self.encoder.width]
        if self.layer_weights is None:
            return F.layer_norm(states[-1], shape).transpose(1, 2)
        normalised = torch.stack([F.layer_norm(state, shape) for state in states], -1)
        return (normalised * self.layer_weights.softmax(0)).sum(-1).transpose(1, 2)

    def emissions_from_states(self, states: Tensor, lengths: Tensor) -> Tensor:
        lengths = lengths.to(states.device, non_blocking=True)
        hidden = zero_padding(states.transpose(1, 2), lengths, time_axis=1)
        for layer in self.recurrent:
            hidden = layer(self.dropout(hidden, lengths), lengths)
        return self.linear(self.dropout(hidden, lengths))

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.encoder.output_lengths(lengths)

    def blocks(self) -> list[nn.Module]:
        return list(self.encoder.layers)

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        # The encoder has PyTorch's layer norm, which on a CPU refuses half weights.
        return self.blocks() if device.type == "cuda" else []
