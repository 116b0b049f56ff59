"""The encoder of w2v-BERT 2.0."""

from typing import Any

import torch
from torch import Tensor, nn

from asr.models.pretrained.encoder import Encoder, Steps, attention_bias, first_of
from asr.models.pretrained.spectral import HOP, WINDOW, FilterBank, centred_bins, in_pairs
from asr.support.spectra import frames_of

_KALDI_FFT_SIZE, _PRE_EMPHASIS = 512, 0.97
_KALDI_FLOOR = torch.finfo(torch.float32).eps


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
        povey_window = torch.hann_window(WINDOW, periodic=False) ** 0.85
        self.filter_bank = FilterBank(povey_window, _KALDI_FFT_SIZE, bins, 20, **scale)
        self.projection = source.feature_projection
        self.positions = stack.embed_positions  # None where attention has its own, as in 2.0.
        self.layers = stack.layers[:depth]
        self.dropout, self.last_norm = stack.dropout, nn.Identity()

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return [(WINDOW, HOP), (2, 2)]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        frames = frames_of((audio * 2**15)[:, 0], WINDOW, HOP)
        frames = frames - frames.mean(2, keepdim=True)
        before = torch.cat([frames[..., :1], frames[..., :-1]], 2)
        features = self.filter_bank(frames - _PRE_EMPHASIS * before).clamp_min(_KALDI_FLOOR).log()
        centred, variances = centred_bins(features, (lengths - WINDOW) // HOP + 1)
        features = centred * (variances + 1e-7).rsqrt()
        return first_of(self.projection(in_pairs(features)))

    def before_layers(self, hidden: Tensor) -> Tensor:
        return self.dropout(hidden)

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        return self.chain(
            hidden,
            span,
            attention_mask=attention_bias(is_audio[:, None], hidden.dtype),
            relative_position_embeddings=self.positions and self.positions(hidden),
            conv_attention_mask=is_audio,
        )
