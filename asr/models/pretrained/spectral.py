"""The mel filter bank and its scalings, for the encoders that compute their own spectra."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from asr.models.base import zero_padding
from asr.models.pretrained.encoder import within
from asr.support.spectra import power_spectrum

SAMPLE_RATE = 16_000
WINDOW, HOP = 400, 160
DECADES = 8  # The range of power that `compressed` keeps, below the utterance's loudest bin.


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


def compressed(power: Tensor, lengths: Tensor) -> Tensor:
    """Take the logarithm of [batch, frames, bins], floored and scaled as Whisper does."""
    levels = power.clamp_min(1e-10).log10()
    unpadded = levels.masked_fill(~within(levels, lengths)[..., None], -torch.inf)
    return torch.maximum(levels, unpadded.amax((1, 2), keepdim=True) - DECADES) / 4 + 1


def centred_bins(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Centre each bin over the utterance's own frames. Return the bins' variances too."""
    counts = lengths[:, None, None]
    # Relative to its first frame, silence is exactly zero, and a division leaves it so.
    features = zero_padding(features - features[:, 0, None], lengths, time_axis=1)
    centred = zero_padding(features - features.sum(1, keepdim=True) / counts, lengths, 1)
    return centred, centred.square().sum(1, keepdim=True) / (counts - 1).clamp_min(1)


def in_pairs(features: Tensor) -> Tensor:
    """Put each two frames of [batch, frames, bins] side by side, and drop an odd last one."""
    # With slices, PyTorch 2.11's export would lose track of the number of frames.
    firsts = 2 * torch.arange(features.shape[1] // 2, device=features.device)
    return torch.cat([features[:, firsts], features[:, firsts + 1]], 2)
