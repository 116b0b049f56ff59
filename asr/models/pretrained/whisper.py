"""Whisper's encoder."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import zero_padding
from asr.models.pretrained.encoder import Encoder, Steps, attention_bias, within
from asr.models.pretrained.spectral import HOP, WINDOW, FilterBank
from asr.support.spectra import frames_of

_DECADES = 8  # The range of power that Whisper keeps, below the utterance's loudest bin.


class Whisper(Encoder):
    """Whisper's encoder (Radford et al., 2022), on an utterance's frames and not on 30 seconds."""

    dropout_keys = "dropout", "attention_dropout", "activation_dropout"
    unused_settings: ClassVar[dict[str, Any]] = {"decoder_layers": 0}

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        stack, bins = source.encoder, source.config.num_mel_bins
        window = torch.hann_window(WINDOW)
        self.filter_bank = FilterBank(window, WINDOW, bins, 0, norm="slaney", mel_scale="slaney")
        self.convs = nn.ModuleList([stack.conv1, stack.conv2]).requires_grad_(False)
        self.positions = stack.embed_positions.requires_grad_(False)
        self.layers = stack.layers[:depth]
        self.dropout = nn.Dropout(stack.dropout)
        self.last_norm = stack.layer_norm if depth == len(stack.layers) else nn.Identity()

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return [(HOP, HOP), (1, 2)]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        # As in its training, the start is reflected and silence follows the end.
        half, lengths = WINDOW // 2, lengths // HOP
        padded = F.pad(F.pad(audio, (0, half)), (half, 0), "reflect")[..., :-HOP]
        hidden = self.filter_bank(frames_of(padded[:, 0], WINDOW, HOP)).clamp_min(1e-10).log10()
        unpadded = hidden.masked_fill(~within(hidden, lengths)[..., None], -torch.inf)
        floor = unpadded.amax((1, 2), keepdim=True) - _DECADES
        hidden = (torch.maximum(hidden, floor) / 4 + 1).transpose(1, 2)
        for conv in self.convs:
            hidden = F.gelu(conv(zero_padding(hidden, lengths, time_axis=2)))
        return hidden.transpose(1, 2)

    def transform(self, hidden: Tensor, is_audio: Tensor) -> list[Tensor]:
        """Run the layers. Positions cover 30 seconds, so attention stays within each 30."""
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        size = self.positions.num_embeddings
        start = self.dropout(hidden + self.positions(frames % size))
        is_visible = is_audio[:, None] & (frames[:, None] // size == frames // size)
        states = self.run_layers(start, attention_mask=attention_bias(is_visible, hidden.dtype))
        return [*states[:-1], self.last_norm(states[-1])]
