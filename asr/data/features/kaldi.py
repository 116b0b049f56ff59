"""Compute the filter banks that sherpa-onnx gives a NeMo model, so that an export can take them."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.data.features.frontend import Frontend, standardised
from asr.support.spectra import frames_of, power_spectrum, triangular_filters

_PREEMPHASIS = 0.97
_FLOOR = torch.finfo(torch.float32).eps
_UNUSED_HZ = 400  # For whole utterances, the filters end this far below half the sample rate.


class KaldiFrames(Frontend):
    """Kaldi's frames of 25 ms every 10 ms, under Slaney's mel filters up to `highest_hz`."""

    filters: Tensor
    window: Tensor

    def __init__(
        self, num_features: int, sample_rate: int, centre_bins: bool, highest_hz: float
    ) -> None:
        super().__init__(num_features, sample_rate)
        self.span, self.hop = sample_rate * 25 // 1000, sample_rate * 10 // 1000
        self.lead = self.span // 2 - self.hop // 2  # Samples of the first frame before the audio.
        self.fft_size = 1 << (self.span - 1).bit_length()
        self.centre_bins = centre_bins
        hz = torch.linspace(0, sample_rate / 2, self.fft_size // 2 + 1, dtype=torch.float64)
        corners = _slaney_corners(highest_hz, num_features)
        filters = triangular_filters(hz, corners) * 2 / (corners[2:] - corners[:-2])
        self.register_buffer("filters", filters.float(), persistent=False)

    def num_frames(self, num_samples: int) -> int:
        return max((num_samples + self.hop // 2) // self.hop, 1)

    def padded_size(self, num_frames: int) -> int:
        return (num_frames - 1) * self.hop + self.span

    def prepare(self, samples: ndarray) -> ndarray:
        mirrored = np.pad(samples, (self.lead, self.span), mode="symmetric")
        return mirrored[: self.padded_size(self.num_frames(len(samples)))]

    def filter_banks(self, audio: Tensor) -> Tensor:
        """Return the log filter bank energies of prepared audio, [batch, frames, bins]."""
        raise NotImplementedError

    def energies(self, audio: Tensor) -> Tensor:
        frames = frames_of(audio, self.span, self.hop)
        before = torch.cat([frames[..., :1], frames[..., :-1]], -1)
        power = power_spectrum((frames - _PREEMPHASIS * before) * self.window, self.fft_size)
        return power @ self.filters


class SherpaLogMel(KaldiFrames):
    """The filter banks for a transducer of whole utterances, standardised as `LogMel`'s are."""

    def __init__(self, num_features: int, sample_rate: int, centre_bins: bool = False) -> None:
        super().__init__(num_features, sample_rate, centre_bins, sample_rate / 2 - _UNUSED_HZ)
        self.cache_key = ["sherpa log-mel", num_features, centre_bins]
        povey_window = torch.hann_window(self.span, periodic=False) ** 0.85
        self.register_buffer("window", povey_window, persistent=False)

    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        return standardised(self.filter_banks(audio), lengths, self.centre_bins)

    def filter_banks(self, audio: Tensor) -> Tensor:
        return self.energies(audio).clamp_min(_FLOOR).log()


def _slaney_corners(highest_hz: float, num_bins: int) -> Tensor:
    """Return the filters' corners in Hz, spaced linearly to 1 kHz and logarithmically above."""
    step = math.log(6.4) / 27
    top = 15 + math.log(highest_hz / 1000) / step if highest_hz > 1000 else highest_hz * 0.015
    mels = torch.linspace(0, top, num_bins + 2, dtype=torch.float64)
    return torch.where(mels > 15, 1000 * ((mels - 15) * step).exp(), mels / 0.015)
