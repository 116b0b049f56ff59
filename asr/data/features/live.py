"""Compute log-mel features for a streaming model: no frame depends on later audio."""

import torch
from torch import Tensor

from asr.data.features.kaldi import KaldiFrames
from asr.support.stream_state import Shapes, StreamState

_GUARD = 2.0**-24  # Added before the logarithm.
_MEMORY_FRAMES = 400  # The running mean forgets with this time constant.
# Energies are averaged at this power, so speech dominates the mean and a pause hardly moves it.
_ROOT = 1 / 3
_OFFSET, _SPREAD = 2.0, 3.0  # About how far speech lies below that mean, and how much it varies.


class LiveLogMel(KaldiFrames):
    """Compute sherpa-onnx's filter banks for a streaming NeMo model, minus a running mean.

    They have a Hann window. With `centre_bins` each bin has its own mean subtracted, and otherwise
    all bins share one mean.
    """

    def __init__(self, num_features: int, sample_rate: int, centre_bins: bool = False) -> None:
        super().__init__(num_features, sample_rate, centre_bins, sample_rate / 2)
        self.cache_key = ["live log-mel", num_features, centre_bins]
        self.register_buffer("window", torch.hann_window(self.span), persistent=False)

    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map prepared audio [batch, samples] to zero-padded features [batch, bins, frames]."""
        features = self.normalised(self.filter_banks(audio))
        positions = torch.arange(features.shape[2], device=audio.device)
        padding = positions >= lengths.to(audio.device, non_blocking=True)[:, None, None]
        return features.masked_fill(padding, 0)

    def filter_banks(self, audio: Tensor) -> Tensor:
        return (self.energies(audio) + _GUARD).log()

    def state_shapes(self) -> Shapes:
        return [(1, self.num_features + 1)]

    def normalised(self, banks: Tensor, past: StreamState | None = None) -> Tensor:
        """Normalise [batch, frames, bins] by the running mean. Return [batch, bins, frames]."""
        # The last column sums the frames' weights. A weight grows with its frame's index, which
        # stands for the decay of all before it, and so the sums are kept as logarithms.
        terms = torch.cat([_ROOT * banks, torch.zeros_like(banks[..., :1])], 2).double()
        positions = torch.arange(1, banks.shape[1] + 1, device=banks.device)[:, None]
        growth = positions.double() / _MEMORY_FRAMES
        sums = (terms + growth).logcumsumexp(1)
        if past:
            sums = (sums.exp() + past.recall()).log()
            past.keep((sums[:, -1:] - growth[-1]).exp().float())
        mean = (sums[..., :-1] - sums[..., -1:]).float() / _ROOT
        if not self.centre_bins:
            mean = mean.mean(2, keepdim=True)
        return ((banks - mean + _OFFSET) / _SPREAD).transpose(1, 2)
