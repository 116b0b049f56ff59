"""The encoder of Granite Speech TurboCTC, a conformer whose attention stays within blocks."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import zero_padding
from asr.models.pretrained.conformer_blocks import (
    FixedBatchNorm,
    by_distance,
    run_unpadded,
    skips_padding,
)
from asr.models.pretrained.encoder import Encoder, Steps, within
from asr.models.pretrained.spectral import (
    DECADES,
    HOP,
    SAMPLE_RATE,
    WINDOW,
    FilterBank,
    compressed,
    in_pairs,
)
from asr.support.spectra import frames_of, mirrored

_FFT_SIZE = 512
_CLASSIFIED_ROWS = 400  # The logits of more frames would come as fresh pages from the kernel.


class Granite(Encoder):
    """The first blocks halve the frames, and so count as its subsampling and not among its layers.

    The middle block's output is classified and fed back. As published, the head shares that
    classifier. Here it keeps its weights, so that training the head leaves cached states right.
    """

    dropout_keys = "attention_dropout", "activation_dropout"
    runs_unpadded = True
    extractor_settings: ClassVar[dict[str, Any]] = {
        **{"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "win_length": WINDOW},
        **{"n_fft": _FFT_SIZE, "delta_win_length": 3, "logmel_floor_db": DECADES},
    }
    distances: Tensor

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        config = source.config
        first = config.num_hidden_layers - self.depth_of(config)
        window = torch.hann_window(WINDOW)
        self.filter_bank = FilterBank(window, _FFT_SIZE, config.num_mel_bins, 0, mel_scale="htk")
        self.input_linear, self.last_norm = source.input_linear, nn.Identity()
        self.subsampling, self.layers = source.layers[:first], source.layers[first:][:depth]
        self.out, self.out_mid = source.out.requires_grad_(False), source.out_mid
        self.out_mid.requires_grad_(False)
        self.register_buffer("distances", source.attention_dists, persistent=False)
        self._halving, self._middle = set(config.subsample_layers), config.num_hidden_layers // 2
        for layer in source.layers[: first + depth]:
            layer.conv.norm = FixedBatchNorm(layer.conv.norm)

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return [(HOP, HOP), (1, 2), *[(2, 2)] * len(config.subsample_layers)]

    @staticmethod
    def depth_of(config: Any) -> int:
        return config.num_hidden_layers - 1 - max(config.subsample_layers, default=-1)

    def low_rank_parts(self) -> Iterable[nn.Module]:
        return [*self.subsampling, *self.layers]

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        num_pairs = (lengths // HOP + 1) // 2
        # An odd number of frames gets one more, which needs a sample at its centre.
        lengths = torch.maximum(lengths, (2 * num_pairs - 1) * HOP + 1)
        samples = torch.cat([audio[:, 0], torch.zeros_like(audio[:, 0, :1])], 1)
        samples = mirrored(samples, lengths, WINDOW // 2, WINDOW // 2, repeats_edge=False)
        banks = compressed(self.filter_bank(frames_of(samples, WINDOW, HOP)), 2 * num_pairs)

        frames, last = torch.arange(banks.shape[1], device=banks.device), 2 * num_pairs[:, None] - 1
        later = banks.gather(1, torch.minimum(frames + 1, last)[..., None].expand_as(banks))
        features = torch.cat([banks, (later - banks[:, (frames - 1).clamp_min(0)]) / 2], 2)

        hidden = zero_padding(self.input_linear(in_pairs(features)), num_pairs, 1)
        for number, layer in enumerate(self.subsampling):
            hidden = self._run(number, layer, hidden, within(hidden, num_pairs))
            num_pairs = num_pairs // 2 if number in self._halving else num_pairs
        return hidden

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        states = [hidden]
        for number, layer in list(enumerate(self.layers, len(self.subsampling)))[span]:
            states.append(self._run(number, layer, states[-1], is_audio))
        return states

    def _run(self, number: int, layer: Any, hidden: Tensor, is_audio: Tensor) -> Tensor:
        is_middle = number + 1 == self._middle
        if not skips_padding(self, hidden):
            hidden = layer(hidden, attention_mask=is_audio, position_embeddings=self.distances)
            return hidden + self.out_mid(self.out(hidden).softmax(-1)) if is_middle else hidden
        hidden = run_unpadded(layer, hidden, is_audio, functools.partial(_attend, layer.self_attn))
        if is_middle:
            is_audio = is_audio[:, 1::2] if number in self._halving else is_audio
            parts = hidden[is_audio].split(_CLASSIFIED_ROWS)
            hidden[is_audio] += torch.cat([self.out_mid(self.out(x).softmax(-1)) for x in parts])
        return hidden


def _attend(module: Any, *parts: Tensor) -> Tensor:
    """Attend within each block of frames, with Shaw's embeddings of the distances."""
    table, results = module.rel_pos_emb.weight, []
    for query, key, value in zip(*(part.split(module.context_size, 1) for part in parts)):
        size = query.shape[1]
        embeddings = table[len(table) // 2 + 1 - size :][: 2 * size - 1].flip(0) * module.scaling
        bias = by_distance(query @ embeddings.T)[None]
        results.append(F.scaled_dot_product_attention(query[None], key[None], value[None], bias))
    return torch.cat(results, 2)[0]
