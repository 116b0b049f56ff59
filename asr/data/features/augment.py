"""Augmentation. All of an utterance's draws come from (seed, epoch, its id), on the host."""

import random
from pathlib import Path

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.config import AugmentConfig
from asr.data import audio
from asr.data.hashing import scramble
from asr.data.utterance import Audio
from asr.support.errors import InputError

# One masked rectangle: first bin, last bin + 1, first frame, last frame + 1.
MaskBounds = tuple[int, int, int, int]


def utterance_rng(seed: int, epoch: int, identifier: str) -> random.Random:
    return random.Random(f"{seed}/{epoch}/{identifier}".encode(errors="replace"))


def draw_masks(
    config: AugmentConfig, bins: int, frames: int, rng: random.Random
) -> list[MaskBounds]:
    """SpecAugment's bands and spans (Park et al., 2019)."""

    def span(size: int, widest: int) -> tuple[int, int]:
        width = rng.randint(0, min(widest, size))
        start = rng.randint(0, size - width)
        return start, start + width

    band = bins * 27 // 80 if config.frequency_width is None else config.frequency_width
    longest = min(config.time_width, int(config.time_share * frames))
    bands = [(*span(bins, band), 0, 0) for _ in range(config.frequency_masks)]
    return bands + [(0, 0, *span(frames, longest)) for _ in range(config.time_masks)]


def apply_masks(features: Tensor, masks: Tensor) -> Tensor:
    """Zero the bands and spans [batch, masks, 4] in features [batch, bins, frames]."""
    if not masks.shape[1]:
        return features
    bounds = masks.to(features.device, non_blocking=True)[..., None]

    def kept(size: int, start: Tensor, end: Tensor) -> Tensor:
        places = torch.arange(size, device=features.device)
        return ((places < start) | (places >= end)).all(1).to(features.dtype)

    bins = kept(features.shape[1], bounds[:, :, 0], bounds[:, :, 1])
    frames = kept(features.shape[2], bounds[:, :, 2], bounds[:, :, 3])
    return features * bins[:, :, None] * frames[:, None]


def draw_speeds(keys: ndarray, num_speeds: int, seed: int, epoch: int) -> ndarray:
    """Which speed each utterance gets, from the hash of its id.

    A whole corpus is drawn at once, so that batches are planned on the lengths they will have.
    """
    bits = keys.astype(np.uint64) + np.uint64(utterance_rng(seed, epoch, "").getrandbits(63))
    return ((scramble(bits) >> np.uint64(33)) % np.uint64(num_speeds)).astype(np.intp)


def change_speed(samples: ndarray, speed: float) -> ndarray:
    """Play faster or slower, pitch and all (Ko et al., 2015)."""
    return audio.resample(samples, round(speed * 100), 100)


class Noise:
    def __init__(self, config: AugmentConfig, sample_rate: int) -> None:
        self.config, self.sample_rate = config, sample_rate
        self.recordings: list[tuple[str, float]] = []
        if config.noise_path and config.noise_probability:
            found = sorted(Path(config.noise_path).rglob("[!.]*"))
            paths = [str(path) for path in found if path.suffix.lower() in audio.SUFFIXES]
            self.recordings = [(path, audio.probe(Audio(path)).seconds) for path in paths]
            if not paths:
                raise InputError(f"data.augment.noise_path: {config.noise_path} holds no audio.")

    def why_absent(self, number: int) -> str | None:
        """Why one of the recordings cannot be opened now, or None if it can."""
        if not self.recordings:
            return None
        return audio.why_absent(Audio(self.recordings[number % len(self.recordings)][0]))

    def add(self, samples: ndarray, rng: random.Random) -> ndarray:
        if rng.random() >= self.config.noise_probability:
            return samples
        if self.recordings:
            path, seconds = rng.choice(self.recordings)
            wanted = min(len(samples) / self.sample_rate, seconds)
            excerpt = Audio(path, rng.uniform(0, seconds - wanted), wanted)
            noise = np.resize(audio.load(excerpt, self.sample_rate), len(samples))
        else:
            generator = np.random.default_rng(rng.getrandbits(64))
            noise = generator.standard_normal(len(samples), np.float32)
        ratio = 10 ** (rng.uniform(*self.config.noise_snr_db) / 10)
        gain = np.sqrt(np.mean(samples**2) / (ratio * np.mean(noise**2) + 1e-20))
        return samples + np.float32(gain) * noise
