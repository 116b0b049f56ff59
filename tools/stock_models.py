"""Our networks from PyTorch's stock layers, with the same parameters. Each gives its emissions.

The conformer gives those of its intermediate layers first.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TDSBlock(nn.Module):
    def __init__(self, channels: int, bins: int, kernel: int, dropout: float) -> None:
        super().__init__()
        width, self.channels = channels * bins, channels
        conv = nn.Conv2d(channels, channels, (1, kernel), padding=(0, kernel // 2))
        self.conv = nn.Sequential(conv, nn.ReLU(), nn.Dropout(dropout))
        self.fc = nn.Sequential(
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.Dropout(dropout),
        )
        self.instance_norms = nn.ModuleList(nn.InstanceNorm1d(width, affine=True) for _ in "12")

    def forward(self, hidden: Tensor) -> Tensor:
        mixed = self.conv(hidden.unflatten(1, (self.channels, -1))).flatten(1, 2)
        hidden = self.instance_norms[0](mixed + hidden)
        return self.instance_norms[1](self.fc(hidden.transpose(1, 2)).transpose(1, 2) + hidden)


class StockTDS(nn.Module):
    def __init__(
        self, bins: int, classes: int, tds_groups: Any, kernel_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.tds, width, self.stride = nn.Sequential(), bins, 1
        for group in tds_groups:
            channels = group["channels"]
            conv = nn.Conv1d(width, channels * bins, kernel_size, group["stride"], kernel_size // 2)
            width, self.stride = channels * bins, self.stride * group["stride"]
            self.tds.extend(
                [conv, nn.ReLU(), nn.Dropout(dropout), nn.InstanceNorm1d(width, affine=True)]
            )
            self.tds.extend(
                TDSBlock(channels, bins, kernel_size, dropout) for _ in range(group["num_blocks"])
            )
        self.linear = nn.Linear(width, classes)

    def forward(self, features: Tensor, lengths: Tensor) -> list[Tensor]:
        return [self.linear(self.tds(features).transpose(1, 2))]


class Attention(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads, self.norm = num_heads, nn.LayerNorm(width)
        self.inputs, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, hidden: Tensor, is_audio: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.inputs(self.norm(hidden)).unflatten(2, (3, self.num_heads, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)

        def turn(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2, -1)
            return (vectors * cos + torch.cat([-second, first], -1) * sin).to(vectors.dtype)

        mask = is_audio[:, None, None]
        attended = F.scaled_dot_product_attention(turn(query), turn(key), value, mask)
        return self.output(attended.transpose(1, 2).flatten(2))


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Convolution(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.gated = _named(
            input_norm=nn.LayerNorm(width), linear=nn.Linear(width, 2 * width), gate=nn.GLU()
        )
        self.depthwise = nn.Conv1d(width, width, kernel_size, padding="same", groups=width)
        self.output = _named(
            input_norm=nn.LayerNorm(width), silu=nn.SiLU(), linear=nn.Linear(width, width)
        )

    def forward(self, hidden: Tensor, is_audio: Tensor) -> Tensor:
        gated = self.gated(hidden).masked_fill(~is_audio[..., None], 0)
        return self.output(self.depthwise(gated.transpose(1, 2)).transpose(1, 2))


class ConformerBlock(nn.Module):
    def __init__(
        self, width: int, num_heads: int, expansion: int, kernel_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.first, self.second = (
            _named(
                input_norm=nn.LayerNorm(width),
                intermediate=nn.Linear(width, expansion * width),
                silu=nn.SiLU(),
                dropout=nn.Dropout(dropout),
                output=nn.Linear(expansion * width, width),
            )
            for _ in range(2)
        )
        self.attention = Attention(width, num_heads)
        self.convolution = Convolution(width, kernel_size)
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(width)

    def forward(self, hidden: Tensor, is_audio: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        hidden = hidden.add(self.dropout(self.first(hidden)), alpha=0.5)
        hidden = hidden + self.dropout(self.attention(hidden, is_audio, cos, sin))
        hidden = hidden + self.dropout(self.convolution(hidden, is_audio))
        return self.norm(hidden.add(self.dropout(self.second(hidden)), alpha=0.5))


class Subsampling(nn.Module):
    def __init__(self, bins: int, channels: int, width: int, factor: int, depthwise: bool) -> None:
        super().__init__()
        sizes = [1] + [channels] * (factor.bit_length() - 2)
        self.convs = nn.ModuleList(
            nn.Conv2d(size, channels, 3, 2, 1, groups=size if depthwise else 1) for size in sizes
        )
        self.pointwise = nn.ModuleList(nn.Linear(size, size) for size in sizes[1:] if depthwise)
        self.projection = nn.Linear(-(-bins // factor) * channels, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        hidden = features.transpose(1, 2)[:, None]
        for number, conv in enumerate(self.convs):
            hidden = conv(hidden)
            if number and self.pointwise:
                hidden = self.pointwise[number - 1](hidden.movedim(1, 3)).movedim(3, 1)
            hidden = hidden.relu()
        return self.norm(self.projection(hidden.permute(0, 2, 3, 1).flatten(2))).float()


class StockConformer(nn.Module):
    def __init__(
        self,
        bins: int,
        classes: int,
        width: int,
        num_layers: int,
        num_heads: int,
        expansion: int,
        kernel_size: int,
        subsampling: int,
        subsampling_channels: int,
        dropout: float,
        intermediate_layers: Sequence[int],
        self_conditioning: bool = False,
        depthwise_subsampling: bool = False,
        **_: Any,
    ) -> None:
        super().__init__()
        if subsampling not in (4, 8):
            raise ValueError("The stock conformer subsamples by 4 or by 8.")
        self.stride = subsampling
        self.head_size, self.scored = width // num_heads, {*intermediate_layers, num_layers}
        self.subsampling = Subsampling(
            bins, subsampling_channels, width, subsampling, depthwise_subsampling
        )
        self.layers = nn.ModuleList(
            ConformerBlock(width, num_heads, expansion, kernel_size, dropout)
            for _ in range(num_layers)
        )
        self.dropout, self.linear = nn.Dropout(dropout), nn.Linear(width, classes)
        self.conditioning = nn.Linear(classes, width) if self_conditioning else None

    def forward(self, features: Tensor, lengths: Tensor) -> list[Tensor]:
        hidden = self.dropout(self.subsampling(features))
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        is_audio = frames < lengths.to(hidden.device)[:, None] / self.stride
        pairs = torch.arange(0, self.head_size, 2, device=hidden.device)
        angles = (frames[:, None] * 10_000 ** (-pairs / self.head_size)).repeat(1, 2)
        cos, sin, emissions = angles.cos(), angles.sin(), []
        for number, block in enumerate(self.layers, 1):
            hidden = block(hidden, is_audio, cos, sin)
            if number in self.scored:
                emissions.append(self.linear(hidden))
                if self.conditioning and number < len(self.layers):
                    hidden = hidden + self.conditioning(emissions[-1].softmax(-1))
        return emissions
