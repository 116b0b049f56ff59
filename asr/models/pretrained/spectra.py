"""Mel spectra, for the encoders that were trained on them."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from asr.support.spectra import frames_of, power_spectrum

SAMPLE_RATE = 16_000


def mel_filters(fft_size: int, bins: int, lowest_hz: int, **scale: Any) -> Tensor:
    """[frequencies, bins], as the library's own feature extractors have them."""
    make = importlib.import_module("transformers.audio_utils").mel_filter_bank
    filters = make(fft_size // 2 + 1, bins, lowest_hz, SAMPLE_RATE // 2, SAMPLE_RATE, **scale)
    return torch.from_numpy(filters).float()


class FilterBank(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, window: Tensor, filters: Tensor) -> None:
        super().__init__()
        self.size, self.fft_size = len(window), 2 * (len(filters) - 1)
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def frames(self, audio: Tensor, hop: int) -> Tensor:
        """[batch, 1, samples] to [batch, frames, window]."""
        return frames_of(audio[:, 0], self.size, hop)

    def forward(self, frames: Tensor) -> Tensor:
        """The power in each bin, [batch, frames, bins], in float32 under any autocast."""
        power = power_spectrum(frames * self.window, self.fft_size)
        if power.is_meta:
            return power @ self.filters
        with torch.autocast(power.device.type, enabled=False):
            return power @ self.filters
