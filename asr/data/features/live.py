"""Compute log-mel features for a streaming model: no frame depends on later audio."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.data.features.frontend import Frontend
from asr.support.spectra import frames_of, power_spectrum, triangular_filters
from asr.support.stream_state import Shapes, StreamState

_PREEMPHASIS = 0.97
_GUARD = 2.0**-24  # Added before the logarithm.
_MEMORY_FRAMES = 400  # The running mean forgets with this time constant.
# Energies are averaged at this power, so speech dominates the mean and a pause hardly moves it.
_ROOT = 1 / 3
_OFFSET, _SPREAD = 2.0, 3.0  # About how far speech lies below that mean, and how much it varies.


class LiveLogMel(Frontend):
    """Compute sherpa-onnx's filter banks for a streaming NeMo model, minus a running mean.

    They use Kaldi's frames of 25 ms every 10 ms, a Hann window and Slaney's mel filters. With
    `centre_bins` each bin has its own mean subtracted, and otherwise all bins share one mean.
    """

    filters: Tensor
    window: Tensor

    def __init__(self, num_features: int, sample_rate: int, centre_bins: bool = False) -> None:
        super().__init__(num_features, sample_rate)
        self.span, self.hop = sample_rate * 25 // 1000, sample_rate * 10 // 1000
        self.lead = self.span // 2 - self.hop // 2  # Samples of the first frame before the audio.
        self.fft_size = 1 << (self.span - 1).bit_length()
        self.cache_key = ["live log-mel", num_features, centre_bins]
        self.centre_bins = centre_bins
        filters = _slaney_filters(self.fft_size // 2 + 1, sample_rate / 2, num_features)
        self.register_buffer("window", torch.hann_window(self.span), persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def num_frames(self, num_samples: int) -> int:
        return max((num_samples + self.hop // 2) // self.hop, 1)

    def padded_size(self, num_frames: int) -> int:
        return (num_frames - 1) * self.hop + self.span

    def prepare(self, samples: ndarray) -> ndarray:
        mirrored = np.pad(samples, (self.lead, self.span), mode="symmetric")
        return mirrored[: self.padded_size(self.num_frames(len(samples)))]

    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map prepared audio [batch, samples] to zero-padded features [batch, bins, frames]."""
        features = self.normalised(self.filter_banks(audio))
        positions = torch.arange(features.shape[2], device=audio.device)
        padding = positions >= lengths.to(audio.device, non_blocking=True)[:, None, None]
        return features.masked_fill(padding, 0)

    def filter_banks(self, audio: Tensor) -> Tensor:
        """Return the log filter bank energies [batch, frames, bins]."""
        frames = frames_of(audio, self.span, self.hop)
        before = torch.cat([frames[..., :1], frames[..., :-1]], -1)
        power = power_spectrum((frames - _PREEMPHASIS * before) * self.window, self.fft_size)
        return (power @ self.filters + _GUARD).log()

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


def _slaney_filters(num_frequencies: int, highest_hz: float, num_bins: int) -> Tensor:
    """Return [frequencies, bins]: equal-area triangles, linear to 1 kHz and logarithmic above."""
    step = math.log(6.4) / 27
    top = 15 + math.log(highest_hz / 1000) / step if highest_hz > 1000 else highest_hz * 0.015
    mels = torch.linspace(0, top, num_bins + 2, dtype=torch.float64)
    corners = torch.where(mels > 15, 1000 * ((mels - 15) * step).exp(), mels / 0.015)
    hz = torch.linspace(0, highest_hz, num_frequencies, dtype=torch.float64)
    return (triangular_filters(hz, corners) * 2 / (corners[2:] - corners[:-2])).float()
