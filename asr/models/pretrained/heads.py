"""The new heads that are trained on an encoder's states."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.conformer import Conformer
from asr.models.conformer_layers import project
from asr.models.recurrent import as_onnx, run_recurrent


class BLSTM(nn.Module):
    """One layer. Reversing each utterance within its length is faster than packing the batch."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.backwards = nn.LSTM(input_size, hidden_size, batch_first=True)

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        frames = torch.arange(hidden.shape[1], device=hidden.device)
        mirror = torch.where(frames < lengths[:, None], lengths[:, None] - 1 - frames, frames)

        def reverse(values: Tensor) -> Tensor:
            return values.gather(1, mirror[..., None].expand_as(values))

        def run(layer: nn.LSTM, inputs: Tensor) -> Tensor:
            if torch.compiler.is_exporting():
                return as_onnx(layer, inputs, lengths)
            return run_recurrent(layer, inputs)[0]

        forwards = run(self.forwards, hidden)
        return torch.cat([forwards, reverse(run(self.backwards, reverse(hidden)))], 2)


class FrameStacking(nn.Module):
    """Joins each `factor` frames into one, and projects that."""

    def __init__(self, input_size: int, width: int, factor: int) -> None:
        super().__init__()
        self.strides = (factor,)
        self.projection = nn.Linear(factor * input_size, width)
        self.norm = nn.LayerNorm(width)

    def forward(
        self, states: Tensor, lengths: Tensor, _past: None = None
    ) -> tuple[Tensor, torch.dtype]:
        """The padding of `states`, [batch, width, frames], must be zeros."""
        (factor,), hidden = self.strides, states.transpose(1, 2)
        if factor > 1:
            count = (hidden.shape[1] + factor - 1) // factor
            hidden = F.pad(hidden, (0, 0, 0, count * factor - hidden.shape[1]))
            hidden = hidden.reshape(hidden.shape[0], count, self.projection.in_features)
        return project(hidden, self.projection, self.norm, (lengths + factor - 1) // factor)


class ConformerHead(Conformer):
    @staticmethod
    def _make_subsampling(
        bins: int, channels: int, width: int, factor: int, depthwise: bool
    ) -> nn.Module:
        return FrameStacking(bins, width, factor)
