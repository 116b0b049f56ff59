"""The encoders that were trained on mel spectra, which they compute themselves from samples."""

import importlib
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import zero_padding
from asr.models.pretrained.encoder import Encoder, Steps, attention_bias, first_of, within
from asr.support.spectra import frames_of, power_spectrum

SAMPLE_RATE = 16_000
_WINDOW, _HOP = 400, 160
_DECADES = 8  # The range of power that Whisper keeps, below the utterance's loudest bin.
_KALDI_FFT_SIZE, _PRE_EMPHASIS = 512, 0.97
_KALDI_FLOOR = torch.finfo(torch.float32).eps


class FilterBank(nn.Module):
    """Computes mel spectra as the feature extractors of transformers do."""

    window: Tensor
    filters: Tensor  # [frequencies, bins]

    def __init__(self, window: Tensor, fft_size: int, bins: int, low_hz: int, **scale: Any) -> None:
        super().__init__()
        make = importlib.import_module("transformers.audio_utils").mel_filter_bank
        filters = make(fft_size // 2 + 1, bins, low_hz, SAMPLE_RATE // 2, SAMPLE_RATE, **scale)
        self.fft_size = fft_size
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        """Return the power in each bin, [batch, frames, bins], in float32 under any autocast."""
        power = power_spectrum(frames * self.window, self.fft_size)
        if power.is_meta:
            return power @ self.filters
        with torch.autocast(power.device.type, enabled=False):
            return power @ self.filters


class Whisper(Encoder):
    """Whisper's encoder (Radford et al., 2022), on an utterance's frames and not on 30 seconds."""

    dropout_keys = "dropout", "attention_dropout", "activation_dropout"
    unused_settings: ClassVar[dict[str, Any]] = {"decoder_layers": 0}

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        stack, bins = source.encoder, source.config.num_mel_bins
        window = torch.hann_window(_WINDOW)
        self.filter_bank = FilterBank(window, _WINDOW, bins, 0, norm="slaney", mel_scale="slaney")
        self.convs = nn.ModuleList([stack.conv1, stack.conv2]).requires_grad_(False)
        self.positions = stack.embed_positions.requires_grad_(False)
        self.layers = stack.layers[:depth]
        self.dropout = nn.Dropout(stack.dropout)
        self.last_norm = stack.layer_norm if depth == len(stack.layers) else nn.Identity()

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return [(_HOP, _HOP), (1, 2)]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        # As in its training, the start is reflected and silence follows the end.
        half, lengths = _WINDOW // 2, lengths // _HOP
        padded = F.pad(F.pad(audio, (0, half)), (half, 0), "reflect")[..., :-_HOP]
        hidden = self.filter_bank(frames_of(padded[:, 0], _WINDOW, _HOP)).clamp_min(1e-10).log10()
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


class W2vBert(Encoder):
    """w2v-BERT 2.0 (Barrault et al., 2023): a conformer on pairs of Kaldi's filter bank frames."""

    dropout_keys = (
        *("hidden_dropout", "attention_dropout", "activation_dropout", "feat_proj_dropout"),
        "conformer_conv_dropout",
    )

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        stack, bins = source.encoder, source.config.feature_projection_input_dim // 2
        scale = {"mel_scale": "kaldi", "triangularize_in_mel_space": True}
        povey_window = torch.hann_window(_WINDOW, periodic=False) ** 0.85
        self.filter_bank = FilterBank(povey_window, _KALDI_FFT_SIZE, bins, 20, **scale)
        self.projection = source.feature_projection
        self.positions = stack.embed_positions  # None where attention has its own, as in 2.0.
        self.layers = stack.layers[:depth]
        self.dropout = stack.dropout

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return [(_WINDOW, _HOP), (2, 2)]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        frames = frames_of((audio * 2**15)[:, 0], _WINDOW, _HOP)
        frames = frames - frames.mean(2, keepdim=True)
        before = torch.cat([frames[..., :1], frames[..., :-1]], 2)
        features = self.filter_bank(frames - _PRE_EMPHASIS * before).clamp_min(_KALDI_FLOOR).log()
        features = _standardised(features, (lengths - _WINDOW) // _HOP + 1)
        count = features.shape[1] // 2
        pairs = torch.cat([features[:, 0 : 2 * count : 2], features[:, 1 : 2 * count : 2]], 2)
        return first_of(self.projection(pairs))

    def transform(self, hidden: Tensor, is_audio: Tensor) -> list[Tensor]:
        return self.run_layers(
            self.dropout(hidden),
            attention_mask=attention_bias(is_audio[:, None], hidden.dtype),
            relative_position_embeddings=self.positions and self.positions(hidden),
            conv_attention_mask=is_audio,
        )


def _standardised(features: Tensor, lengths: Tensor) -> Tensor:
    """Standardise each bin over the utterance's own frames."""
    counts = lengths[:, None, None]
    # Relative to its first frame, silence is exactly zero, and the division leaves it so.
    features = zero_padding(features - features[:, :1], lengths, time_axis=1)
    centred = zero_padding(features - features.sum(1, keepdim=True) / counts, lengths, 1)
    return centred * (centred.square().sum(1, keepdim=True) / (counts - 1) + 1e-7).rsqrt()
