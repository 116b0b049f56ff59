"""The conformer (Gulati et al., 2020), with rotary positions and no statistics over the batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import Model, convolved_size, lengths_or_full, zero_padding
from asr.models.layers import Dropout, convolve

_TIME_STRIDES = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2), 6: (2, 3), 8: (2, 2, 2)}


class Subsampling(nn.Module):
    """3 x 3 convolutions that each halve the bins, then a projection and a norm."""

    def __init__(self, bins: int, channels: int, width: int, factor: int) -> None:
        super().__init__()
        if factor not in _TIME_STRIDES:
            raise ValueError(f"subsampling must be one of {list(_TIME_STRIDES)}, not {factor}.")
        self.strides = _TIME_STRIDES[factor]
        inputs = [1] + [channels] * (len(self.strides) - 1)
        self.convs = nn.ModuleList(nn.Conv2d(each, channels, 3) for each in inputs)
        for _ in self.strides:
            bins = convolved_size(bins, 3, 2)
        self.projection = nn.Linear(bins * channels, width)
        self.norm = nn.LayerNorm(width)
        for conv in self.convs.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """[batch, bins, frames] to [batch, frames', width]."""
        hidden = features.transpose(1, 2)[..., None]
        for conv, stride in zip(self.convs, self.strides):
            assert isinstance(conv, nn.Conv2d)
            hidden = zero_padding(hidden, lengths, time_axis=1)
            hidden = convolve(hidden, conv.weight, conv.bias, (stride, 2)).relu()
            lengths = convolved_size(lengths, 3, stride)
        return self.norm(self.projection(hidden.flatten(2)))


class FeedForward(nn.Sequential):
    def __init__(self, width: int, expansion: int, dropout: float) -> None:
        super().__init__(
            nn.LayerNorm(width),
            nn.Linear(width, expansion * width),
            nn.SiLU(),
            Dropout(dropout),
            nn.Linear(expansion * width, width),
        )


class Attention(nn.Module):
    """Self-attention whose queries and keys are turned by their position (Su et al., 2021)."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads, self.head_size = num_heads, width // num_heads
        self.norm = nn.LayerNorm(width)
        self.inputs = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, hidden: Tensor, is_audio: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, frames, _ = hidden.shape
        projected = self.inputs(self.norm(hidden))
        heads = projected.view(batch, frames, 3, self.num_heads, self.head_size)
        query, key, value = (each.transpose(1, 2) for each in heads.unbind(2))

        def turn(vectors: Tensor) -> Tensor:
            swapped = vectors.roll(self.head_size // 2, -1)
            return (vectors * cos + swapped * sin).to(vectors.dtype)

        mask = is_audio[:, None, None]
        attended = F.scaled_dot_product_attention(turn(query), turn(key), value, mask)
        return self.output(attended.transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    """A gated, depthwise convolution. A layer norm stands where the paper has a batch norm."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.gated = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.depthwise = nn.Conv1d(width, width, kernel_size, groups=width)
        self.output = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, hidden: Tensor, is_audio: Tensor) -> Tensor:
        gated = self.gated(hidden).masked_fill(~is_audio[..., None], 0)
        # Time lies along the last spatial axis, where oneDNN has its fast depthwise kernels.
        weight, bias = self.depthwise.weight[:, :, None], self.depthwise.bias
        mixed = convolve(gated[:, None], weight, bias, (1, 1), self.depthwise.groups)
        return self.output(mixed.squeeze(1))


class ConformerBlock(nn.Module):
    def __init__(
        self, width: int, num_heads: int, expansion: int, kernel_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.first = FeedForward(width, expansion, dropout)
        self.attention = Attention(width, num_heads)
        self.convolution = Convolution(width, kernel_size)
        self.second = FeedForward(width, expansion, dropout)
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        # Each module starts small, or together they drown the audio and training stalls on blanks.
        for last in (
            self.first[-1],
            self.attention.output,
            self.convolution.output[-1],
            self.second[-1],
        ):
            for parameter in last.parameters():
                parameter.detach().mul_(0.1)

    def forward(self, hidden: Tensor, is_audio: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        hidden = hidden.add(self.dropout(self.first(hidden)), alpha=0.5)
        hidden = hidden + self.dropout(self.attention(hidden, is_audio, cos, sin))
        hidden = hidden + self.dropout(self.convolution(hidden, is_audio))
        hidden = hidden.add(self.dropout(self.second(hidden)), alpha=0.5)
        return self.norm(hidden)


class Conformer(Model):
    """The outputs of `intermediate_layers` share the last layer (Lee and Watanabe, 2021)."""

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
    ) -> None:
        super().__init__()
        if width % (2 * num_heads) or kernel_size % 2 == 0:
            raise ValueError("width must be a multiple of 2 * num_heads, and kernel_size odd.")
        self.head_size = width // num_heads
        self.intermediate_layers = set(intermediate_layers)
        self.intermediate_weight = intermediate_weight if intermediate_layers else 0.0
        self.subsampling = Subsampling(input_size, subsampling_channels, width, subsampling)
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(
            ConformerBlock(width, num_heads, expansion, kernel_size, dropout)
            for _ in range(num_layers)
        )
        self.linear = nn.Linear(width, output_size)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        lengths = lengths_or_full(features, lengths)
        return self.linear(self._encode(features, lengths)[-1]), self.output_lengths(lengths)

    def weighted_emissions(self, features: Tensor, lengths: Tensor) -> list[tuple[float, Tensor]]:
        """The final emissions, then the intermediate ones, each with its share of the loss."""
        *inner, last = map(self.linear, self._encode(features, lengths))
        weight = self.intermediate_weight
        return [(1 - weight, last), *((weight / len(inner), each) for each in inner)]

    def output_lengths(self, lengths: Tensor) -> Tensor:
        for stride in self.subsampling.strides:
            lengths = convolved_size(lengths, 3, stride)
        return lengths

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def _encode(self, features: Tensor, lengths: Tensor) -> list[Tensor]:
        """The outputs of the intermediate blocks and of the last one."""
        lengths = lengths.to(features.device, non_blocking=True)
        # The residual stream keeps the features' precision under autocast.
        hidden = self.dropout(self.subsampling(features, lengths).to(features.dtype))
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        is_audio = frames < self.output_lengths(lengths).clamp_min(1)[:, None]
        pairs = torch.arange(0, self.head_size, 2, device=hidden.device).to(hidden.dtype)
        angles = frames[:, None] * 10_000 ** (-pairs / self.head_size)
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        outputs = []
        for number, block in enumerate(self.layers, 1):
            hidden = block(hidden, is_audio, cos, sin)
            if number in self.intermediate_layers or number == len(self.layers):
                outputs.append(hidden)
        return outputs
