"""Mel spectra, for the encoders that were trained on them."""

import importlib
import math
from typing import Any

import torch
from torch import Tensor, nn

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
        if not torch.onnx.is_in_onnx_export():
            return audio[:, 0].unfold(1, self.size, hop)
        starts = torch.arange((audio.shape[2] - self.size) // hop + 1) * hop
        return audio[:, 0][:, starts[:, None] + torch.arange(self.size)]

    def forward(self, frames: Tensor) -> Tensor:
        """The power in each bin, [batch, frames, bins], in float32 under any autocast."""
        windowed = frames * self.window
        if torch.onnx.is_in_onnx_export():  # Not every runtime has a Fourier transform.
            turns = torch.outer(torch.arange(self.size), torch.arange(self.fft_size // 2 + 1))
            angles = turns.double() * 2 * math.pi / self.fft_size
            real, imaginary = windowed @ angles.cos().float(), windowed @ angles.sin().float()
        else:
            spectrum = torch.fft.rfft(windowed, self.fft_size)
            real, imaginary = spectrum.real, spectrum.imag
        power = real.square() + imaginary.square()
        if power.is_meta:
            return power @ self.filters
        with torch.autocast(power.device.type, enabled=False):
            return power @ self.filters
