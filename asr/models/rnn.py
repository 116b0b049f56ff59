"""A model of convolutions over time and frequency, followed by recurrent layers."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from asr.models.base import Model, convolved_size, lengths_or_full, zero_padding
from asr.models.layers import Dropout
from asr.models.recurrent import allow_scattered_weights, as_onnx, run_one_layer, run_recurrent

Size2d = int | Sequence[int]

_CELLS = {"RNN": nn.RNN, "GRU": nn.GRU, "LSTM": nn.LSTM}


class RNN(Model):
    """An RNN after one convolution for each of `channels`. Sizes are numbers or (bins, frames)."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        cell_type: str,
        hidden_size: int,
        num_layers: int,
        dropout: float = 0.0,
        bidirectional: bool = False,
        channels: Sequence[int] = (8, 8),
        kernel_sizes: Sequence[Size2d] | None = None,
        strides: Sequence[Size2d] | None = None,
    ) -> None:
        super().__init__()
        self.convs = nn.Sequential()
        width, height = 1, input_size
        kernels = [_pair(size) for size in kernel_sizes or [5] * len(channels)]
        steps = [_pair(size) for size in strides or [2] * len(channels)]
        for count, kernel, stride in zip(channels, kernels, steps, strict=True):
            padding = (kernel[0] // 2, kernel[1] // 2)
            self.convs.extend([nn.Conv2d(width, count, kernel, stride, padding), nn.ReLU()])
            if dropout > 0:  # gtn_applications numbers a dropout here.
                self.convs.append(nn.Identity())
            width, height = count, convolved_size(height, kernel[0], stride[0])
        cell, sizes = _CELLS[cell_type.upper()], (width * height, hidden_size, num_layers)
        self.rnn = cell(*sizes, bidirectional=bidirectional, batch_first=True)
        self.dropout = Dropout(dropout)
        if dropout > 0 and num_layers > 1:
            allow_scattered_weights()
        self.linear = nn.Linear(hidden_size * (1 + bidirectional), output_size)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        lengths = lengths_or_full(features, lengths)
        hidden = features[:, None]
        for layer in self.convs:
            if isinstance(layer, nn.Conv2d):
                hidden = zero_padding(hidden, lengths, time_axis=3)
                lengths = convolved_size(lengths, layer.kernel_size[1], layer.stride[1])
            hidden = layer(hidden)
            if isinstance(layer, nn.ReLU) and self._uses_dropout():
                frames = self._drop(hidden.flatten(1, 2).transpose(1, 2), lengths)
                hidden = frames.transpose(1, 2).unflatten(1, hidden.shape[1:3])
        return self.linear(self._recur(hidden.flatten(1, 2).transpose(1, 2), lengths)), lengths

    def output_lengths(self, lengths: Tensor) -> Tensor:
        for layer in self.convs:
            if isinstance(layer, nn.Conv2d):
                lengths = convolved_size(lengths, layer.kernel_size[1], layer.stride[1])
        return lengths

    def _recur(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return as_onnx(self.rnn, hidden, lengths)
        # Left to sort by itself, the packing copies its order from the device and waits.
        descending, order = lengths.cpu().clamp_min(1).sort(descending=True)
        order, undo = torch.stack([order, order.argsort()]).to(hidden.device, non_blocking=True)

        def pack(padded: Tensor) -> PackedSequence:
            return pack_padded_sequence(padded[order], descending, batch_first=True)

        packed, stack = pack(hidden), self.rnn
        if self._uses_dropout() and stack.num_layers > 1:
            shape = *hidden.shape[:2], self.linear.in_features
            for number in range(stack.num_layers):
                if number:
                    mask = pack(self._drop(packed.data.new_ones(shape), lengths))
                    packed = PackedSequence(packed.data * mask.data, packed.batch_sizes)
                packed = run_recurrent(partial(run_one_layer, stack, number), packed)
        else:
            packed = run_recurrent(stack, packed)[0]
        return pad_packed_sequence(packed, True, total_length=hidden.shape[1])[0][undo]

    def _uses_dropout(self) -> bool:
        return self.training and self.dropout.rate > 0

    def _drop(self, frames: Tensor, lengths: Tensor) -> Tensor:
        return self.dropout(frames, lengths.to(frames.device, torch.long, non_blocking=True))


def _pair(size: Size2d) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
