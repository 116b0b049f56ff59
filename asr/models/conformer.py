"""The conformer (Gulati et al., 2020), with rotary positions and no statistics over the batch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models import kernels
from asr.models.base import Augment, LossTerms, Model, convolved_size, lengths_or_full, zero_padding
from asr.models.dropout import Mask
from asr.models.layers import Dropout, cast_together, convolve

_TIME_STRIDES = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2), 6: (2, 3), 8: (2, 2, 2)}
# In bf16 a CPU's fused attention takes nearly twice as long as plain products, which are used while
# their quadratic memory is small.
_MOST_UNFUSED_FRAMES = 512
_HEAD_BYTES = 16  # cuDNN's and the memory-efficient attention need a multiple of this.
_NEVER = -3e4  # A score whose weight is exactly zero, and which is finite even in fp16.


class Subsampling(nn.Module):
    """3 x 3 convolutions that each halve the bins, then a projection and a norm."""

    def __init__(self, bins: int, channels: int, width: int, factor: int) -> None:
        super().__init__()
        if factor not in _TIME_STRIDES:
            raise ValueError(f"subsampling must be one of {list(_TIME_STRIDES)}, not {factor}.")
        self.strides = _TIME_STRIDES[factor]
        inputs = [1] + [channels] * (len(self.strides) - 1)
        self.convs = nn.ModuleList(nn.Conv2d(in_channels, channels, 3) for in_channels in inputs)
        for _ in self.strides:
            bins = convolved_size(bins, 3, 2)
        self.projection = nn.Linear(bins * channels, width)
        self.norm = nn.LayerNorm(width)
        for conv in self.convs.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, torch.dtype]:
        """[batch, bins, frames] to [batch, frames', width], and the type of the products."""
        hidden = zero_padding(features.transpose(1, 2), lengths, time_axis=1)[..., None]
        for conv, stride in zip(self.convs, self.strides):
            assert isinstance(conv, nn.Conv2d)
            hidden = convolve(hidden, conv.weight, conv.bias, (stride, 2))
            lengths = convolved_size(lengths, 3, stride)
            hidden = kernels.activate(hidden.flatten(2), None, lengths, "relu").view_as(hidden)
        return project(hidden.flatten(2), self.projection, self.norm, lengths)


def project(
    hidden: Tensor, projection: nn.Linear, norm: nn.LayerNorm, lengths: Tensor
) -> tuple[Tensor, torch.dtype]:
    """The first block's input, and the type of the products."""
    hidden = F.linear(hidden, projection.weight)
    wide = _at_least_float32(hidden.dtype)
    return kernels.layer_norm(hidden, projection.bias, None, norm, lengths, wide)[1], hidden.dtype


def _numbered(layers: dict[int, nn.Module]) -> Any:
    """Layers under the numbers that they have in checkpoints."""
    return nn.ModuleDict({str(number): layer for number, layer in layers.items()})


def _feed_forward(width: int, inner: int) -> Any:
    return _numbered(
        {0: nn.LayerNorm(width), 1: nn.Linear(width, inner), 4: nn.Linear(inner, width)}
    )


class Attention(nn.Module):
    """Self-attention whose queries and keys are turned by their position (Su et al., 2021)."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads, self.head_size = num_heads, width // num_heads
        self.norm = nn.LayerNorm(width)
        self.inputs = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(
        self, projected: Tensor, lengths: Tensor, attention_bias: Tensor, turns: Tensor
    ) -> Tensor:
        """What lies between the products with the two weights."""
        batch, frames, _ = projected.shape
        query, key, value = (
            part.reshape(batch, frames, self.num_heads, self.head_size).transpose(1, 2)
            for part in kernels.rotary(projected, self.inputs.bias, turns, lengths)
        )
        if query.is_cpu and query.dtype == torch.bfloat16 and frames <= _MOST_UNFUSED_FRAMES:
            scores = (query * self.head_size**-0.5) @ key.transpose(2, 3)
            attended = scores.add_(attention_bias).softmax(-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value, attention_bias)
        return attended.transpose(1, 2).flatten(2)


class Convolution(nn.Module):
    """A gated, depthwise convolution. A layer norm stands where the paper has a batch norm."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.gated = _numbered({0: nn.LayerNorm(width), 1: nn.Linear(width, 2 * width)})
        self.depthwise = nn.Conv1d(width, width, kernel_size, groups=width)
        self.output = _numbered({0: nn.LayerNorm(width), 2: nn.Linear(width, width)})

    def forward(self, projected: Tensor, lengths: Tensor) -> Tensor:
        """What lies between the products with the two weights."""
        taps, bias = self.depthwise.weight.squeeze(1), self.depthwise.bias
        mixed = kernels.gated_convolution(projected, self.gated["1"].bias, taps, lengths)
        norm, dtype = self.output["0"], projected.dtype
        return kernels.layer_norm(mixed, bias, None, norm, lengths, dtype, silu=True)[1]


class ConformerBlock(nn.Module):
    """Feed-forward, attention, convolution and feed-forward modules, each added to its input.

    Each is a norm and two linear layers with something between them. Matrix products alternate with
    fused layers, which add the biases too: the one after a module also takes the next one's norm.
    """

    num_masks = 6

    def __init__(self, width: int, num_heads: int, expansion: int, kernel_size: int) -> None:
        super().__init__()
        self.first = _feed_forward(width, expansion * width)
        self.attention = Attention(width, num_heads)
        self.convolution = Convolution(width, kernel_size)
        self.second = _feed_forward(width, expansion * width)
        self.norm = nn.LayerNorm(width)
        # Each module starts small, or together they drown the audio and training stalls on blanks.
        for last in self._linear_layers()[1::2]:
            for parameter in last.parameters():
                parameter.detach().mul_(0.1)

    def forward(
        self,
        hidden: Tensor,
        lengths: Tensor,
        attention_bias: Tensor,
        turns: Tensor,
        masks: Sequence[Mask],
    ) -> Tensor:
        """Products have the type of `attention_bias`, and the residual stream that of `hidden`."""
        layers, dtype = self._linear_layers(), attention_bias.dtype
        weights = dict(zip(layers, cast_together([layer.weight for layer in layers], dtype)))

        def product(layer: nn.Linear, inputs: Tensor) -> Tensor:
            return F.linear(inputs, weights[layer])

        def feed_forward(layer: nn.Linear, normed: Tensor, mask: Mask) -> Tensor:
            return kernels.activate(product(layer, normed), layer.bias, lengths, "silu", mask)

        def add(
            layer: nn.Linear, inner: Tensor, mask: Mask, scale: float, norm: nn.Module
        ) -> tuple[Tensor, Tensor]:
            update, wanted = product(layer, inner), hidden.dtype if norm is self.norm else dtype
            return kernels.layer_norm(
                update, layer.bias, hidden, norm, lengths, wanted, mask, scale
            )

        first, attention, convolution = self.first, self.attention, self.convolution
        hidden, normed = kernels.layer_norm(hidden, None, None, first["0"], lengths, dtype)

        inner = feed_forward(first["1"], normed, masks[0])
        hidden, normed = add(first["4"], inner, masks[1], 0.5, attention.norm)

        inner = attention(product(attention.inputs, normed), lengths, attention_bias, turns)
        hidden, normed = add(attention.output, inner, masks[2], 1.0, convolution.gated["0"])

        inner = convolution(product(convolution.gated["1"], normed), lengths)
        hidden, normed = add(convolution.output["2"], inner, masks[3], 1.0, self.second["0"])

        inner = feed_forward(self.second["1"], normed, masks[4])
        return add(self.second["4"], inner, masks[5], 0.5, self.norm)[1]

    def _linear_layers(self) -> list[nn.Linear]:
        attention, convolution = self.attention, self.convolution
        return [
            *(self.first["1"], self.first["4"], attention.inputs, attention.output),
            *(convolution.gated["1"], convolution.output["2"], self.second["1"], self.second["4"]),
        ]


class Conformer(Model):
    """The outputs of `intermediate_layers` share the last layer (Lee and Watanabe, 2021).

    With `self_conditioning`, the next block hears their predictions (Nozaki and Komatsu, 2021).
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        width: int = 256,
        num_layers: int = 12,
        num_heads: int = 4,
        expansion: int = 4,
        kernel_size: int = 31,
        subsampling: int = 4,
        subsampling_channels: int = 64,
        dropout: float = 0.1,
        intermediate_layers: Sequence[int] = (),
        intermediate_weight: float = 0.3,
        self_conditioning: bool = False,
    ) -> None:
        super().__init__()
        if width % (2 * num_heads) or kernel_size % 2 == 0:
            raise ValueError("width must be a multiple of 2 * num_heads, and kernel_size odd.")
        if self_conditioning and not intermediate_layers:
            raise ValueError("self_conditioning needs intermediate_layers.")
        self.head_size = width // num_heads
        self.intermediate_layers = set(intermediate_layers)
        self.intermediate_weight = intermediate_weight if intermediate_layers else 0.0
        self.subsampling = self._make_subsampling(
            input_size, subsampling_channels, width, subsampling
        )
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(
            ConformerBlock(width, num_heads, expansion, kernel_size) for _ in range(num_layers)
        )
        self.linear = nn.Linear(width, output_size)
        self.conditioning = nn.Linear(output_size, width) if self_conditioning else None

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        lengths = lengths_or_full(features, lengths)
        hidden = self._encode(features, lengths)[-1].to(features.dtype)
        return self.linear(hidden), self.output_lengths(lengths)

    def emissions_by_term(self, features: Tensor, lengths: Tensor, augment: Augment) -> LossTerms:
        if not (self.training and self.intermediate_layers):
            return super().emissions_by_term(features, lengths, augment)
        *inner, last = map(self.linear, self._encode(augment(features), lengths))
        terms = {"final": (1 - self.intermediate_weight, last)}
        for number, emissions in zip(sorted(self.intermediate_layers), inner):
            terms[f"intermediate_{number}"] = self.intermediate_weight / len(inner), emissions
        return terms

    def output_lengths(self, lengths: Tensor) -> Tensor:
        for stride in self.subsampling.strides:
            lengths = convolved_size(lengths, 3, stride)
        return lengths

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        return list(self.layers)

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        # The convolution is a fused layer, so a block compiles whole.
        return [(block, "forward") for block in self.layers]

    def speed_warnings(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        if device.type != "cuda" or self.head_size * dtype.itemsize % _HEAD_BYTES == 0:
            return []
        return [
            f"Attention heads of width {self.head_size} reach none of a GPU's fused kernels, so "
            "they are slow and take memory quadratic in the length. Make model.width / "
            f"model.num_heads a multiple of {_HEAD_BYTES // 2}."
        ]

    @staticmethod
    def _make_subsampling(bins: int, channels: int, width: int, factor: int) -> Any:
        return Subsampling(bins, channels, width, factor)

    def _encode(self, features: Tensor, lengths: Tensor) -> list[Tensor]:
        """The outputs of the intermediate blocks and of the last one."""
        lengths = lengths.to(features.device, torch.long, non_blocking=True)
        hidden, dtype = self.subsampling(features, lengths)
        lengths = self.output_lengths(lengths)
        hidden = self.dropout(hidden, lengths)
        attention_bias, turns = (
            _attention_bias(hidden, lengths, dtype),
            _turns(hidden, self.head_size),
        )
        size = ConformerBlock.num_masks
        masks, outputs = self.dropout.draw(size * len(self.layers), hidden), []
        for number, block in enumerate(self.layers, 1):
            hidden = block(
                hidden, lengths, attention_bias, turns, masks[(number - 1) * size :][:size]
            )
            if number in self.intermediate_layers or number == len(self.layers):
                outputs.append(hidden)
            if number in self.intermediate_layers and self.conditioning:
                hidden = hidden + self.conditioning(self.linear(hidden).softmax(-1))
        return outputs


def _attention_bias(hidden: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    """What attention adds to its scores: [batch, 1, 1, frames], far below zero in the padding.

    A GPU's fused attention wants rows that start at multiples of 16, or each layer pads them anew.
    """
    frames = hidden.shape[1]
    places = torch.arange((frames + 15) // 16 * 16, device=hidden.device)
    padding = places >= lengths.clamp_min(1)[:, None, None, None]
    return torch.zeros_like(padding, dtype=dtype).masked_fill(padding, _NEVER)[..., :frames]


def _turns(hidden: Tensor, head_size: int) -> Tensor:
    """[frames, head size]: the cosines and sines of each frame's angles."""
    frames = torch.arange(hidden.shape[1], device=hidden.device)
    pairs = torch.arange(0, head_size, 2, device=hidden.device).to(hidden.dtype)
    angles = frames[:, None] * 10_000 ** (-pairs / head_size)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32
