"""Whisper's encoder (Radford et al., 2022), on an utterance's own frames and not on 30 seconds."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.models.base import zero_padding
from asr.models.pretrained.encoder import Encoder, Steps, attention_bias, first_of, within
from asr.models.pretrained.spectra import FilterBank, mel_filters

_WINDOW, _HOP = 400, 160
_DECADES = 8  # Of power, below the utterance's loudest bin.


class Whisper(Encoder):
    dropout_keys = "dropout", "attention_dropout", "activation_dropout"

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        stack, bins = source.encoder, source.config.num_mel_bins
        filters = mel_filters(_WINDOW, bins, 0, norm="slaney", mel_scale="slaney")
        self.filter_bank = FilterBank(torch.hann_window(_WINDOW), filters)
        self.convs = torch.nn.ModuleList([stack.conv1, stack.conv2]).requires_grad_(False)
        self.positions = stack.embed_positions.requires_grad_(False)
        self.layers = stack.layers[:depth]
        self.dropout = torch.nn.Dropout(stack.dropout)
        self.last_norm = stack.layer_norm if depth == len(stack.layers) else torch.nn.Identity()

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return [(_HOP, _HOP), (1, 2)]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        # As in its training, the start is reflected and silence follows the end.
        half, lengths = _WINDOW // 2, lengths // _HOP
        padded = F.pad(F.pad(audio, (0, half)), (half, 0), "reflect")[..., :-_HOP]
        hidden = self.filter_bank(self.filter_bank.frames(padded, _HOP)).clamp_min(1e-10).log10()
        heard = hidden.masked_fill(~within(hidden, lengths)[..., None], -torch.inf)
        floor = heard.amax((1, 2), keepdim=True) - _DECADES
        hidden = (torch.maximum(hidden, floor) / 4 + 1).transpose(1, 2)
        for conv in self.convs:
            hidden = F.gelu(conv(zero_padding(hidden, lengths, time_axis=2)))
        return hidden.transpose(1, 2)

    def transform(self, hidden: Tensor, is_audio: Tensor) -> list[Tensor]:
        """It has positions for 30 seconds, so each further 30 attend only to themselves."""
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        size = self.positions.num_embeddings
        states = [self.dropout(hidden + self.positions(frames % size))]
        is_heard = is_audio[:, None] & (frames[:, None] // size == frames // size)
        bias = attention_bias(is_heard, hidden.dtype)
        for layer in self.layers:
            states.append(first_of(layer(states[-1], attention_mask=bias)))
        return [*states[:-1], self.last_norm(states[-1])]
