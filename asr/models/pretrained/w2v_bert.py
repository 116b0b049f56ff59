"""w2v-BERT 2.0 (Barrault et al., 2023): a conformer over pairs of Kaldi's filter bank frames."""

from typing import Any

import torch
from torch import Tensor

from asr.models.base import zero_padding
from asr.models.pretrained.encoder import Encoder, Steps, attention_bias, first_of, lengths_after
from asr.models.pretrained.spectra import FilterBank, mel_filters

_WINDOW, _HOP, _FFT_SIZE = 400, 160, 512
_PRE_EMPHASIS = 0.97
_FLOOR = torch.finfo(torch.float32).eps


class W2vBert(Encoder):
    dropout_keys = (
        *("hidden_dropout", "attention_dropout", "activation_dropout", "feat_proj_dropout"),
        "conformer_conv_dropout",
    )

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        stack, bins = source.encoder, source.config.feature_projection_input_dim // 2
        filters = mel_filters(
            _FFT_SIZE, bins, 20, mel_scale="kaldi", triangularize_in_mel_space=True
        )
        povey_window = torch.hann_window(_WINDOW, periodic=False) ** 0.85
        self.filter_bank = FilterBank(povey_window, filters)
        self.projection = source.feature_projection
        self.positions = stack.embed_positions  # None where attention has its own, as in 2.0.
        self.layers = stack.layers[:depth]
        self.dropout = stack.dropout

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return [(_WINDOW, _HOP), (2, 2)]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        frames = self.filter_bank.frames(audio * 2**15, _HOP)
        frames = frames - frames.mean(2, keepdim=True)
        before = torch.cat([frames[..., :1], frames[..., :-1]], 2)
        features = self.filter_bank(frames - _PRE_EMPHASIS * before).clamp_min(_FLOOR).log()
        features = _standardised(features, lengths_after(self.steps[:1], lengths))
        count = features.shape[1] // 2
        pairs = torch.cat([features[:, 0 : 2 * count : 2], features[:, 1 : 2 * count : 2]], 2)
        return first_of(self.projection(pairs))

    def transform(self, hidden: Tensor, is_audio: Tensor) -> list[Tensor]:
        states = [self.dropout(hidden)]
        arguments = {
            "attention_mask": attention_bias(is_audio[:, None], hidden.dtype),
            "relative_position_embeddings": self.positions and self.positions(hidden),
            "conv_attention_mask": is_audio,
        }
        for layer in self.layers:
            states.append(first_of(layer(states[-1], **arguments)))
        return states


def _standardised(features: Tensor, lengths: Tensor) -> Tensor:
    """Each bin by itself, over the utterance's own frames."""
    counts = lengths[:, None, None]
    # Relative to its first frame, silence is exactly zero, and the division leaves it so.
    features = zero_padding(features - features[:, :1], lengths, time_axis=1)
    centred = zero_padding(features - features.sum(1, keepdim=True) / counts, lengths, 1)
    return centred * (centred.square().sum(1, keepdim=True) / (counts - 1) + 1e-7).rsqrt()
