"""Time-depth separable convolutions over time and frequency."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from asr.models.base import convolved_size
from asr.models.layers import convolve
from asr.models.tds import TDSBlock, TDSStack


class PlaneConv(nn.Conv3d):
    """Mixes a few channels, alike for each depth of [batch, frames, height, channels * depth]."""

    def forward(self, input: Tensor) -> Tensor:
        batch, frames, height, _ = input.shape
        by_depth = input.reshape(batch, frames, height, self.in_channels, -1)
        by_depth = by_depth.permute(0, 4, 1, 2, 3).contiguous()
        weight = self.weight[:, :, 0].transpose(2, 3)
        mixed = convolve(by_depth.flatten(0, 1), weight, self.bias, (1, 1))
        return mixed.reshape(by_depth.shape).permute(0, 2, 3, 4, 1).reshape(input.shape)


class Subsample2d(nn.Conv2d):
    """A strided convolution over [batch, frames, height, channels]."""

    def forward(self, input: Tensor) -> Tensor:
        stride = (self.stride[1], self.stride[0])
        return convolve(input, self.weight.transpose(2, 3), self.bias, stride)


class TDS2d(TDSStack):
    """2-D TDS. Each group has `channels`, `num_blocks` and `stride`. Pairs are (bins, frames)."""

    new_axis = 3

    def __init__(
        self,
        input_size: int,
        output_size: int,
        depth: int,
        tds_groups: Sequence[Mapping[str, Any]],
        kernel_size: Sequence[int],
        dropout: float,
    ) -> None:
        kernel_bins, kernel_frames = kernel_size
        if kernel_bins % 2 == 0:
            raise ValueError(f"A TDS kernel must be odd to keep its height, not {kernel_bins}.")
        super().__init__(kernel_frames, dropout)
        kernel = (kernel_bins, kernel_frames)
        width, height = 1, input_size
        for group in tds_groups:
            channels, (bin_stride, stride) = group["channels"], group["stride"]
            subsample = Subsample2d(width, channels * depth, kernel, (bin_stride, stride))
            width, height = channels * depth, convolved_size(height, kernel_bins, bin_stride)
            blocks = [
                TDSBlock(PlaneConv(channels, channels, (1, *kernel)), width)
                for _ in range(group["num_blocks"])
            ]
            self.add_group(stride, subsample, width, blocks)
        self.linear = nn.Linear(width * height, output_size)
