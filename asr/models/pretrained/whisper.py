"""Whisper's encoder."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import Augment, zero_padding
from asr.models.pretrained.encoder import Encoder, Steps, attention_bias
from asr.models.pretrained.spectral import HOP, WINDOW, FilterBank, compressed
from asr.support.spectra import frames_of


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
        power = self.filter_bank(frames_of(padded[:, 0], WINDOW, HOP))
        hidden = compressed(power, lengths).transpose(1, 2)
        for conv in self.convs:
            hidden = F.gelu(conv(zero_padding(hidden, lengths, time_axis=2)))
        return hidden.transpose(1, 2)

    def before_layers(self, hidden: Tensor) -> Tensor:
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        return self.dropout(hidden + self.positions(frames % self.positions.num_embeddings))

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        """Run the layers. Positions cover 30 seconds, so attention stays within each 30."""
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        size = self.positions.num_embeddings
        is_visible = is_audio[:, None] & (frames[:, None] // size == frames // size)
        return self.chain(hidden, span, attention_mask=attention_bias(is_visible, hidden.dtype))


class PaddedWhisper(Whisper):
    """The encoder as its own decoder knows it: silence fills each input up to a whole window."""

    unused_settings: ClassVar[dict[str, Any]] = {"decoder_layerdrop": 0.0}

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        self.convs.requires_grad_(True)

    def window_states(self, audio: Tensor, lengths: Tensor, augment: Augment | None) -> Tensor:
        """Map [batch, 1, samples] to the states of all of a window's frames."""
        size = 2 * HOP * self.positions.num_embeddings
        padded = F.pad(zero_padding(audio, lengths, time_axis=2), (0, size - audio.shape[2]))
        return self(padded, torch.full_like(lengths, size), augment)[-1]

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        return self.chain(hidden, span, attention_mask=None)
