"""Parakeet's encoder, a FastConformer (Rekesh et al., 2023)."""

import functools
import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from asr.models.base import convolved_size, zero_padding
from asr.models.layers import convolve
from asr.models.pretrained.conformer_blocks import (
    FixedBatchNorm,
    by_distance,
    run_unpadded,
    skips_padding,
)
from asr.models.pretrained.encoder import Encoder, Steps, lengths_after
from asr.models.pretrained.spectral import HOP, SAMPLE_RATE, WINDOW, FilterBank, centred_bins
from asr.support.spectra import frames_of

_FFT_SIZE, _PRE_EMPHASIS, GUARD = 512, 0.97, 2.0**-24


class Parakeet(Encoder):
    dropout_keys = "dropout", "attention_dropout", "activation_dropout"
    runs_unpadded = True
    extractor_settings: ClassVar[dict[str, Any]] = {
        **{"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "win_length": WINDOW},
        **{"n_fft": _FFT_SIZE, "preemphasis": _PRE_EMPHASIS},
    }

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        window, bins = torch.hann_window(WINDOW, periodic=False), source.config.num_mel_bins
        self.filter_bank = FilterBank(window, _FFT_SIZE, bins, 0, norm="slaney", mel_scale="slaney")
        self.subsampling, self._scale = source.subsampling, source.input_scale
        self.positions = source.encode_positions
        self.dropout = nn.Dropout(source.dropout)
        self.layers, self.last_norm = source.layers[:depth], nn.Identity()
        for layer in source.layers[:depth]:
            layer.conv.norm = FixedBatchNorm(layer.conv.norm)

    @staticmethod
    def steps_of(config: Any) -> Steps:
        halvings = int(math.log2(config.subsampling_factor))
        return [(HOP, HOP), *[(1, config.subsampling_conv_stride)] * halvings]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        samples = audio[:, 0] - _PRE_EMPHASIS * F.pad(audio[:, 0, :-1], (1, 0))
        samples = F.pad(zero_padding(samples, lengths, 1), (WINDOW // 2, WINDOW // 2 - HOP))
        banks = (self.filter_bank(frames_of(samples, WINDOW, HOP)) + GUARD).log()
        return self._embed_banks(banks, lengths // HOP)

    def embed_banks(self, banks: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Do the rest of `embed` for log filter banks [batch, frames, bins]. Give lengths too."""
        return self._embed_banks(banks, lengths), lengths_after(self.steps[1:], lengths)

    def _embed_banks(self, banks: Tensor, lengths: Tensor) -> Tensor:
        centred, variances = centred_bins(banks, lengths)
        features = centred / (variances.sqrt() + 1e-5)
        if not skips_padding(self, features):
            return self.subsampling.linear(self._subsampled(features, lengths)) * self._scale
        rows = zip(features, lengths.tolist())
        alone = [self._subsampled(row[None, :length], None)[0] for row, length in rows]
        hidden = self.subsampling.linear(torch.cat(alone)) * self._scale
        hidden = pad_sequence(list(hidden.split(list(map(len, alone)))), batch_first=True)
        size = int(lengths_after(self.steps[1:], torch.tensor(features.shape[1])))
        return F.pad(hidden, (0, 0, 0, size - hidden.shape[1]))

    def _subsampled(self, features: Tensor, lengths: Tensor | None) -> Tensor:
        hidden = features[..., None]
        for layer in self.subsampling.layers:
            if isinstance(layer, nn.ReLU):
                hidden = hidden.relu_()
            elif isinstance(layer, nn.Conv2d):
                stride = layer.stride[0]
                if lengths is not None and stride > 1:
                    hidden = zero_padding(hidden, lengths, 1)
                    lengths = convolved_size(lengths, 3, stride)
                hidden = convolve(hidden, layer.weight, layer.bias, (stride, stride))
            else:
                hidden = layer(hidden)
        return hidden.transpose(2, 3).flatten(2)

    def before_layers(self, hidden: Tensor) -> Tensor:
        return self.dropout(hidden)

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        if not skips_padding(self, hidden):
            mask, positions = is_audio[:, None, None], self.positions(hidden)
            return self.chain(hidden, span, attention_mask=mask, position_embeddings=positions)
        states, positions = [hidden], self.positions(hidden[:1])[0]
        layers: list[Any] = list(self.layers)[span]
        for layer in layers:
            keys = layer.self_attn.relative_k_proj(positions)
            attend = functools.partial(_attend, layer.self_attn, keys)
            states.append(run_unpadded(layer, states[-1], is_audio, attend))
        return states


def _attend(
    module: Any, position_keys: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Transformer-XL's attention. `position_keys` has each distance, the highest first."""
    heads, size, _ = query.shape
    keys = position_keys[len(position_keys) // 2 + 1 - size :][: 2 * size - 1]
    keys = keys.unflatten(1, (heads, -1)).permute(1, 2, 0)
    bias = by_distance((query + module.bias_v[:, None]).mul_(module.scaling) @ keys)
    query = query + module.bias_u[:, None]
    return F.scaled_dot_product_attention(query[None], key[None], value[None], bias[None])[0]
