"""Define the front end interface, and compute log-mel features for a batch on any device."""

import enum
import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from asr.support.spectra import frames_of, power_spectrum, triangular_filters


class Stage(enum.Enum):
    """A stage says how far an example's inputs have been processed."""

    AUDIO = "audio"  # [samples], prepared for the front end.
    FEATURES = "features"  # [frames, bins], from a cache or a dataset module.
    STATES = "states"  # [frames, width], from the cache of a frozen encoder.


class Frontend(nn.Module):
    """Turn audio into a model's input: `prepare` on the host, then `forward` on the device."""

    dummy_frames = 64  # The length of the input that an idle rank runs.
    frame_multiple = 8  # Convolution libraries plan for each new shape, so shapes should be few.
    cache_key: object = None  # It holds every setting that affects the result of `to_cache`.
    cached_stage = Stage.FEATURES
    window_seconds: float | None = None  # The length that the model pads each input to, if any.

    def __init__(self, num_features: int, sample_rate: int) -> None:
        super().__init__()
        self.num_features, self.sample_rate = num_features, sample_rate

    def num_frames(self, num_samples: int) -> int:
        raise NotImplementedError

    def padded_size(self, num_frames: int) -> int:
        """Return the number of samples that `forward` needs to give `num_frames` frames."""
        raise NotImplementedError

    def row_shape(self, stage: Stage, num_frames: int) -> tuple[int, ...]:
        if stage is Stage.AUDIO:
            return (self.padded_size(num_frames),)
        return num_frames, self.num_features

    def step_frames(self, stage: Stage) -> int:
        """Return the frame multiple that batches are padded to. Raw audio counts in samples."""
        return self.frame_multiple

    @property
    def step_seconds(self) -> float:
        """Return the duration of one padding step, which is the same at every stage."""
        frames = self.num_frames(2 * self.sample_rate) - self.num_frames(self.sample_rate)
        return self.frame_multiple / frames

    def prepare(self, samples: ndarray) -> ndarray:
        raise NotImplementedError

    def mask_shape(self, inputs: ndarray, num_frames: int) -> tuple[int, int]:
        """Return the bins and frames that SpecAugment masks in prepared or cached inputs."""
        return self.num_features, num_frames

    def utterance_features(self, samples: ndarray) -> Tensor:
        """Compute the features [bins, frames] of one utterance."""
        audio = torch.from_numpy(self.prepare(samples))[None]
        return self(audio, torch.tensor([self.num_frames(len(samples))]))[0]

    def to_cache(self, samples: ndarray) -> Tensor:
        return self.utterance_features(samples)


class LogMel(Frontend):
    """Compute log-mels in a 25 ms Hann window every 10 ms, and standardise each utterance.

    All bins share one mean and deviation. `centre_bins` centres each, removing channel colouring.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, num_features: int, sample_rate: int, centre_bins: bool = False) -> None:
        super().__init__(num_features, sample_rate)
        self.fft_size, self.hop = sample_rate * 25 // 1000, sample_rate * 10 // 1000
        self.cache_key = ["log-mel", num_features, centre_bins]
        self.centre_bins = centre_bins
        filters = _mel_filters(self.fft_size // 2 + 1, sample_rate // 2, num_features)
        self.register_buffer("window", torch.hann_window(self.fft_size), persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def num_frames(self, num_samples: int) -> int:
        return 1 + (num_samples - self.fft_size % 2) // self.hop

    def padded_size(self, num_frames: int) -> int:
        return (num_frames - 1) * self.hop + self.fft_size

    def prepare(self, samples: ndarray) -> ndarray:
        """Reflect the ends of one utterance, which a batch's zeros would otherwise stand in for."""
        reflected = np.pad(samples, self.fft_size // 2, mode="reflect")
        return reflected[: self.padded_size(self.num_frames(len(samples)))]

    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map prepared audio [batch, samples] to zero-padded features [batch, bins, frames]."""
        frames = frames_of(audio, self.fft_size, self.hop)
        power = power_spectrum(frames * self.window, self.fft_size)
        return standardised((power @ self.filters).add_(1e-6).log_(), lengths, self.centre_bins)


def standardised(features: Tensor, lengths: Tensor, centre_bins: bool) -> Tensor:
    """Standardise each utterance of [batch, frames, bins]. Return [batch, bins, frames]."""
    lengths = lengths.to(features.device, non_blocking=True)[:, None, None]
    padding = torch.arange(features.shape[1], device=features.device)[:, None] >= lengths
    count = lengths * features.shape[2]
    # Relative to one of its own values, silence is exactly zero, not a rounding error that the
    # division would blow up.
    features = (features - features[:, :1, :1]).masked_fill_(padding, 0)
    mean = features.sum(1, keepdim=True) / lengths
    if not centre_bins:
        mean = mean.mean(2, keepdim=True)
    centred = features.sub_(mean).masked_fill_(padding, 0)
    variance = centred.square().sum((1, 2), keepdim=True) / (count - 1).clamp_min(1)
    return centred.div_(variance.sqrt() + 1e-6).transpose(1, 2)


def _mel_filters(num_frequencies: int, highest_hz: int, num_bins: int) -> Tensor:
    """Return [frequencies, bins]: triangles of height one, evenly spaced on HTK's mel scale."""
    mels = torch.linspace(0, 2595 * math.log10(1 + highest_hz / 700), num_bins + 2)
    corners, hz = 700 * (10 ** (mels / 2595) - 1), torch.linspace(0, highest_hz, num_frequencies)
    return triangular_filters(hz, corners)
