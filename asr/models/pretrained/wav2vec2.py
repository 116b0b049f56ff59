"""wav2vec 2.0 and its like: HuBERT, WavLM, XLS-R and MMS."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from asr.models.base import zero_padding
from asr.models.pretrained.encoder import Encoder, Steps, attention_bias, first_of, lengths_after


class Wav2Vec2(Encoder):
    dropout_keys = "hidden_dropout", "attention_dropout", "activation_dropout", "feat_proj_dropout"
    takes_raw_samples = True

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__(source, depth)
        stack = source.encoder
        self.convs = source.feature_extractor.conv_layers.requires_grad_(False)
        self.projection = source.feature_projection
        self.positions = stack.pos_conv_embed
        self.layers = stack.layers[:depth]
        self.dropout = stack.dropout
        norm_is_last = source.config.do_stable_layer_norm
        is_whole = depth == len(stack.layers)
        self.first_norm = nn.Identity() if norm_is_last else stack.layer_norm
        self.last_norm = stack.layer_norm if norm_is_last and is_whole else nn.Identity()

    @staticmethod
    def steps_of(config: Any) -> Steps:
        return list(zip(config.conv_kernel, config.conv_stride))

    def embed(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """The convolutions do not pad, so only the base models' group norm needs the lengths."""
        first, *others = self.convs
        if isinstance(norm := getattr(first, "layer_norm", None), nn.GroupNorm):
            lengths = lengths_after(self.steps[:1], lengths)
            hidden = zero_padding(first.conv(audio).to(audio.dtype), lengths, time_axis=2)
            counts = lengths[:, None, None]
            hidden = zero_padding(hidden - hidden.sum(2, keepdim=True) / counts, lengths, 2)
            variance = hidden.square().sum(2, keepdim=True) / counts
            scale = norm.weight[:, None] * (variance + norm.eps).rsqrt()
            hidden = first.activation(hidden * scale + norm.bias[:, None])
        else:
            hidden = first(audio)
        for conv in others:
            hidden = conv(hidden)
        return first_of(self.projection(hidden.transpose(1, 2)))

    def transform(self, hidden: Tensor, is_audio: Tensor) -> list[Tensor]:
        start = self.dropout(self.first_norm(hidden + self.positions(hidden)))
        *inner, last = self._run_layers([start], is_audio)
        return [*inner, self.last_norm(last)]

    def _run_layers(self, states: list[Tensor], is_audio: Tensor) -> list[Tensor]:
        bias = attention_bias(is_audio[:, None], states[0].dtype)
        for layer in self.layers:
            states.append(first_of(layer(states[-1], attention_mask=bias)))
        return states


class WavLM(Wav2Vec2):
    replayable = False  # Its attention computes relative positions on the host.

    def low_rank_parts(self) -> Iterable[nn.Module]:
        # Its attention reads the weights of its linear layers, and never calls them.
        return [layer.get_submodule("feed_forward") for layer in self.layers]

    def _run_layers(self, states: list[Tensor], is_audio: Tensor) -> list[Tensor]:
        bias = None
        for layer in self.layers:
            hidden, bias = layer(states[-1], attention_mask=is_audio, position_bias=bias)[:2]
            states.append(hidden)
        return states
