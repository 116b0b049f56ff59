"""A wav2vec 2.0, HuBERT or WavLM encoder, run so that it never sees padding."""

from typing import Any

import torch
from torch import Tensor, nn

from asr.models.base import Augment, zero_padding


class Encoder(nn.Module):
    """The first `depth` layers of a transformers model, under a forward pass of our own.

    The library's own pass takes its group norm over the padding, reads its mask on the host, and
    drops layers at random, which would leave each rank with other unused parameters.
    """

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__()
        config, stack = source.config, source.encoder
        self.width: int = config.hidden_size
        self.steps: list[tuple[int, int]] = list(zip(config.conv_kernel, config.conv_stride))
        self.is_wavlm = config.model_type == "wavlm"
        self.convs = source.feature_extractor.conv_layers.requires_grad_(False)
        self.projection = source.feature_projection
        self.positions = stack.pos_conv_embed
        self.layers = stack.layers[:depth]
        self.dropout = stack.dropout
        norm_is_last = config.do_stable_layer_norm
        is_whole = depth == len(stack.layers)
        self.first_norm = nn.Identity() if norm_is_last else stack.layer_norm
        self.last_norm = stack.layer_norm if norm_is_last and is_whole else nn.Identity()

    def forward(
        self, audio: Tensor, lengths: Tensor, augment: Augment | None = None
    ) -> list[Tensor]:
        """[batch, 1, samples] to the first layer's input and each layer's output.

        Those are [batch, frames, width].
        """
        lengths = lengths.to(audio.device, non_blocking=True)
        hidden = _first(self.projection(self._convolve(audio, lengths).transpose(1, 2)))
        if augment:
            hidden = augment(hidden.transpose(1, 2)).transpose(1, 2)
        lengths = self.output_lengths(lengths)
        hidden = zero_padding(hidden, lengths, time_axis=1)
        states = [self.dropout(self.first_norm(hidden + self.positions(hidden)))]

        is_audio = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
        attention_bias = torch.zeros_like(is_audio, dtype=hidden.dtype).masked_fill(~is_audio, -1e4)
        bias = None
        for layer in self.layers:
            if self.is_wavlm:
                hidden, bias = layer(states[-1], attention_mask=is_audio, position_bias=bias)[:2]
            else:
                hidden = _first(layer(states[-1], attention_mask=attention_bias[:, None, None]))
            states.append(hidden)
        return [*states[:-1], self.last_norm(states[-1])]

    def output_lengths(self, lengths: Tensor) -> Tensor:
        for kernel, stride in self.steps:
            lengths = (lengths - kernel) // stride + 1
        return lengths

    def _convolve(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """The convolutions do not pad, so only the base models' group norm needs the lengths."""
        first, *others = self.convs
        hidden = zero_padding(audio, lengths, time_axis=2)
        if isinstance(norm := getattr(first, "layer_norm", None), nn.GroupNorm):
            kernel, stride = self.steps[0]
            lengths = (lengths - kernel) // stride + 1
            hidden = zero_padding(first.conv(hidden).to(audio.dtype), lengths, time_axis=2)
            counts = lengths[:, None, None]
            hidden = zero_padding(hidden - hidden.sum(2, keepdim=True) / counts, lengths, 2)
            variance = hidden.square().sum(2, keepdim=True) / counts
            scale = norm.weight[:, None] * (variance + norm.eps).rsqrt()
            hidden = first.activation(hidden * scale + norm.bias[:, None])
        else:
            hidden = first(hidden)
        for conv in others:
            hidden = conv(hidden)
        return hidden


def _first(result: Any) -> Tensor:
    """Some layers give a tuple, depending on the family and on the library's version."""
    return result[0] if isinstance(result, tuple) else result
