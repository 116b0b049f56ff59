"""The wav2vec 2.0 family of encoders, which includes HuBERT, WavLM, XLS-R and MMS."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import zero_padding
from asr.models.pretrained.encoder import Encoder, Steps, attention_bias, first_of, lengths_after
from asr.support.spectra import frames_of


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
        """Run the convolutions. They do not pad, so only the base models' norm needs lengths."""
        first, *others = self.convs
        if isinstance(getattr(first, "layer_norm", None), nn.GroupNorm):
            counts = lengths_after(self.steps[:1], lengths)
            hidden = first.activation(_normalised_convolution(first, audio[:, 0], counts))
            # With the channels last, the convolution libraries transpose nothing between layers.
            hidden = hidden[:, None].permute(0, 3, 1, 2)
            for layer in others:
                weight, stride = layer.conv.weight[:, :, None], (1, layer.conv.stride[0])
                hidden = layer.activation(F.conv2d(hidden, weight, layer.conv.bias, stride))
            hidden = hidden[:, :, 0]
        else:
            hidden = audio
            for layer in self.convs:
                hidden = layer(hidden)
        return first_of(self.projection(hidden.transpose(1, 2)))

    def before_layers(self, hidden: Tensor) -> Tensor:
        return self.dropout(self.first_norm(hidden + self.positions(hidden)))

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        bias = attention_bias(is_audio[:, None], hidden.dtype)
        return self.chain(hidden, span, attention_mask=bias)


def _normalised_convolution(layer: Any, audio: Tensor, counts: Tensor) -> Tensor:
    """Map [batch, samples] to [batch, frames, channels] by the first convolution and its norm.

    That is the model's largest tensor. Each channel is linear in a few samples, so its mean and
    variance over the `counts` frames of audio follow from theirs, and the norm folds into each
    utterance's own weights. The filters cancel most of the sound, which takes float64.
    """
    conv, norm = layer.conv, layer.layer_norm
    patches = frames_of(audio, conv.kernel_size[0], conv.stride[0])
    filters, sizes = conv.weight[:, 0].T.double(), counts[:, None, None]
    unpadded = zero_padding(patches.double(), counts, time_axis=1)
    means = unpadded.sum(1, keepdim=True) / sizes
    covariances = unpadded.transpose(1, 2) @ unpadded / sizes - means.transpose(1, 2) * means
    variances = (filters * (covariances @ filters)).sum(1, keepdim=True).clamp_min(0)
    weights = filters * (norm.weight / (variances + norm.eps).sqrt())
    centred = (patches - means).to(audio.dtype)
    return torch.baddbmm(norm.bias, centred, weights.to(audio.dtype))


class WavLM(Wav2Vec2):
    replayable = False  # Its attention computes relative positions on the host.
    resumes = False  # Its first layer computes them for all the others.

    def low_rank_parts(self) -> Iterable[nn.Module]:
        # Its attention reads the weights of its linear layers, and never calls them.
        return [layer.get_submodule("feed_forward") for layer in self.layers]

    def run_layers(self, hidden: Tensor, is_audio: Tensor, span: slice) -> list[Tensor]:
        states, bias = [hidden], None
        for layer in list(self.layers)[span]:
            hidden, bias = layer(states[-1], attention_mask=is_audio, position_bias=bias)[:2]
            states.append(hidden)
        return states
