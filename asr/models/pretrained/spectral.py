"""The mel filter bank of the encoders that compute their own spectra from samples."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from asr.support.spectra import power_spectrum

SAMPLE_RATE = 16_000
WINDOW, HOP = 400, 160


class FilterBank(nn.Module):
    """Computes mel spectra as the feature extractors of transformers do."""

    window: Tensor
    filters: Tensor  # [frequencies, bins]

    def __init__(self, window: Tensor, fft_size: int, bins: int, low_hz: int, **scale: Any) -> None:
        super().__init__()
        make = importlib.import_module("transformers.audio_utils").mel_filter_bank
        filters = make(fft_size // 2 + 1, bins, low_hz, SAMPLE_RATE // 2, SAMPLE_RATE, **scale)
        self.fft_size = fft_size
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        """Return the power in each bin, [batch, frames, bins], in float32 under any autocast."""
        power = power_spectrum(frames * self.window, self.fft_size)
        if power.is_meta:
            return power @ self.filters
        with torch.autocast(power.device.type, enabled=False):
            return power @ self.filters
