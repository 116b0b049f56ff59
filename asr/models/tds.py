"""Time-depth separable convolutions (Hannun et al., 2019), over time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models import kernels
from asr.models.base import Mask, Model, convolved_size, lengths_or_full, zero_padding
from asr.models.layers import Dropout, DropoutNorm, convolve


class TimeConv(nn.Conv2d):
    """Mixes a few channels over time, alike for each bin of [batch, frames, 1, channels * bins]."""

    def forward(self, input: Tensor) -> Tensor:
        by_bin = input[:, :, 0].unflatten(-1, (self.in_channels, -1)).transpose(2, 3).contiguous()
        mixed = convolve(by_bin, self.weight.transpose(2, 3), self.bias, (1, 1))
        return mixed.transpose(2, 3).reshape(input.shape)


class Subsample(nn.Conv1d):
    """A strided convolution over [batch, frames, 1, channels]."""

    def forward(self, input: Tensor) -> Tensor:
        # Time lies along the last spatial axis, where oneDNN is three times as fast.
        weight, stride = self.weight[:, :, None], (1, self.stride[0])
        return convolve(input.transpose(1, 2), weight, self.bias, stride).transpose(1, 2)


class TDSBlock(nn.Module):
    """A convolution, then two linear layers, each part with a residual and a norm."""

    num_masks = 3

    def __init__(self, conv: nn.Module, width: int) -> None:
        super().__init__()
        # The numbers in these names are those of gtn_applications' checkpoints.
        self.conv = nn.Sequential(conv)
        self.fc = nn.ModuleDict({"0": nn.Linear(width, width), "3": nn.Linear(width, width)})
        self.instance_norms = nn.ModuleList(
            [DropoutNorm(width, relu=True), DropoutNorm(width, relu=False)]
        )

    def forward(self, hidden: Tensor, counts: Tensor, masks: Sequence[Mask]) -> Tensor:
        return self.after_convolution(self.conv(hidden), hidden, counts, masks)

    def after_convolution(
        self, mixed: Tensor, hidden: Tensor, counts: Tensor, masks: Sequence[Mask]
    ) -> Tensor:
        """Run the rest of the block. The fused layers add the biases and find their gradients."""
        first: Any = self.fc["0"]
        second: Any = self.fc["3"]
        hidden = self.instance_norms[0](mixed, counts, masks[0], hidden)
        inner = F.linear(hidden.flatten(1, 2), first.weight)
        inner = kernels.activate(inner, first.bias, counts, "relu", masks[1])
        update = F.linear(inner, second.weight).view_as(hidden)
        return self.instance_norms[1](update, counts, masks[2], hidden, second.bias)


class TDSStack(Model):
    """Groups of a strided convolution, a norm and blocks, on [batch, frames, height, channels]."""

    replayable = True
    linear: nn.Linear
    new_axis: int  # The axis that makes [batch, frames, bins] the first convolution's input.

    def __init__(self, kernel_frames: int, dropout: float) -> None:
        super().__init__()
        if kernel_frames % 2 == 0:
            raise ValueError(f"A TDS kernel must be odd to keep its length, not {kernel_frames}.")
        self.tds = nn.ModuleDict()
        self.dropout = Dropout(dropout)
        self.kernel_frames = kernel_frames
        self.groups: list[tuple[int, list[str]]] = []  # The time stride, and the layers' names.

    def add_group(self, stride: int, conv: nn.Module, width: int, blocks: list[TDSBlock]) -> None:
        # gtn_applications numbers a ReLU and a dropout between the convolution and its norm.
        first = len(self.tds) + 2 * len(self.groups)
        names = [str(n) for n in [first, *range(first + 3, first + 4 + len(blocks))]]
        self.tds.update(dict(zip(names, [conv, DropoutNorm(width, relu=True), *blocks])))
        self.groups.append((stride, names))

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        lengths = given_lengths = lengths_or_full(features, lengths)
        hidden = features.transpose(1, 2).unsqueeze(self.new_axis)
        lengths = lengths.to(hidden.device, torch.long, non_blocking=True)
        hidden = zero_padding(hidden, lengths, time_axis=1).contiguous()
        for stride, (conv, norm, *blocks) in self.groups:
            hidden = self.tds[conv](hidden)
            lengths = convolved_size(lengths, self.kernel_frames, stride)
            height, size = hidden.shape[2], TDSBlock.num_masks
            counts = lengths if height == 1 else lengths * height
            first, *masks = self.dropout.draw(1 + size * len(blocks), hidden)
            hidden = self.tds[norm](hidden, counts, first)
            for number, block in enumerate(blocks):
                hidden = self.tds[block](hidden, counts, masks[number * size :][:size])
        return self.linear(hidden.transpose(2, 3).flatten(2)), self.output_lengths(given_lengths)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        for stride, _ in self.groups:
            lengths = convolved_size(lengths, self.kernel_frames, stride)
        return lengths

    def blocks(self) -> list[nn.Module]:
        return [layer for layer in self.tds.values() if isinstance(layer, TDSBlock)]

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        return TDSStack.blocks(self)

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        return [(block, "after_convolution") for block in TDSStack.blocks(self)]


class TDS(TDSStack):
    """TDS over time. Each group has `channels`, `num_blocks` and a `stride` (2 if absent)."""

    new_axis = 2

    def __init__(
        self,
        input_size: int,
        output_size: int,
        tds_groups: Sequence[Mapping[str, Any]],
        kernel_size: int,
        dropout: float,
    ) -> None:
        super().__init__(kernel_size, dropout)
        width = input_size
        for group in tds_groups:
            channels, stride = group["channels"], group.get("stride", 2)
            subsample = Subsample(width, channels * input_size, kernel_size, stride)
            width = channels * input_size
            blocks = [
                TDSBlock(TimeConv(channels, channels, (1, kernel_size)), width)
                for _ in range(group["num_blocks"])
            ]
            self.add_group(stride, subsample, width, blocks)
        self.linear = nn.Linear(width, output_size)
