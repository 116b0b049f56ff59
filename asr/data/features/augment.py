"""Augment utterances. Each random draw is made on the host, from (seed, epoch, utterance id)."""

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

_ZEROS_SHARE = 0.2  # This share of pauses is digital silence.
_RECORDED_SHARE = 0.7  # This share of the other pauses is recorded noise, if there is any.
_PAUSE_SNR_DB = (5, 50)
_QUIETER_SHARE, _QUIETER_DB = 0.4, 40  # This share of joined clips loses up to this many dB.
_CLICK_SHARE, _CLICK_SECONDS, _CLICK_SNR_DB = 0.15, 0.015, (-25, 0)


def utterance_rng(seed: int, epoch: int, identifier: str) -> random.Random:
    return random.Random(f"{seed}/{epoch}/{identifier}".encode(errors="replace"))


def draw_masks(
    config: AugmentConfig, bins: int, frames: int, rng: random.Random
) -> list[MaskBounds]:
    """Draw SpecAugment's frequency bands and time spans (Park et al., 2019)."""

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
        positions = torch.arange(size, device=features.device)
        return ((positions < start) | (positions >= end)).all(1).to(features.dtype)

    bins = kept(features.shape[1], bounds[:, :, 0], bounds[:, :, 1])
    frames = kept(features.shape[2], bounds[:, :, 2], bounds[:, :, 3])
    return features * bins[:, :, None] * frames[:, None]


def draw_speeds(keys: ndarray, num_speeds: int, seed: int, epoch: int) -> ndarray:
    """Draw the index of each utterance's speed from the hash of its id.

    A whole corpus is drawn at once, so that batches are planned on the lengths they will have.
    """
    return (_draw_bits(keys, utterance_rng(seed, epoch, "")) % num_speeds).astype(np.intp)


def draw_pauses(keys: ndarray, config: AugmentConfig, seed: int, epoch: int) -> ndarray:
    """Draw the seconds of pause to add to each utterance from the hash of its id."""
    shares = draw_shares(keys, random.Random(f"{seed}/{epoch}"))
    return (1 - shares / config.pause_probability).clip(min=0) * config.pause_seconds


def draw_shares(keys: ndarray, rng: random.Random) -> ndarray:
    """Draw a number from 0 to 1 for each key."""
    return _draw_bits(keys, rng) / 2**31


def _draw_bits(keys: ndarray, rng: random.Random) -> ndarray:
    return scramble(keys.astype(np.uint64) + np.uint64(rng.getrandbits(63))) >> np.uint64(33)


def change_speed(samples: ndarray, speed: float) -> ndarray:
    """Change the tempo and the pitch together (Ko et al., 2015)."""
    return audio.resample(samples, round(speed * 100), 100)


class Noise:
    def __init__(self, config: AugmentConfig, sample_rate: int) -> None:
        self.config, self.sample_rate = config, sample_rate
        self.recordings: list[tuple[str, float]] = []
        chances = config.noise_probability, config.pause_probability, config.join_probability
        if config.noise_path and any(chances):
            files = sorted(Path(config.noise_path).rglob("[!.]*"))
            paths = [str(path) for path in files if path.suffix.lower() in audio.SUFFIXES]
            self.recordings = [(path, audio.probe(Audio(path)).seconds) for path in paths]
            if not paths:
                raise InputError(f"data.augment.noise_path: {config.noise_path} holds no audio.")

    def why_absent(self, number: int) -> str | None:
        """Return the reason that noise recording `number` cannot be opened now, or None."""
        if not self.recordings:
            return None
        return audio.why_absent(Audio(self.recordings[number % len(self.recordings)][0]))

    def add(self, samples: ndarray, rng: random.Random) -> ndarray:
        if rng.random() >= self.config.noise_probability:
            return samples
        noise = (self._recorded_noise if self.recordings else _coloured_noise)(len(samples), rng)
        return samples + _scale_to_snr(samples, noise, rng.uniform(*self.config.noise_snr_db))

    def with_pause(self, samples: ndarray, seconds: float, rng: random.Random) -> ndarray:
        """Add a pause before the speech or after it."""
        pause = self._pause(samples, seconds, rng)
        return np.concatenate([pause, samples] if rng.random() < 0.5 else [samples, pause])

    def join(self, clips: list[ndarray], pauses: list[float], rng: random.Random) -> ndarray:
        """Join clips, each after its pause, with the level changes and clicks of long recordings.

        The noise is added before the levels change, or it would drown the quieter clips.
        """
        joined, ends = self.chain(clips, pauses, rng)
        for clip, end in zip(clips, ends):
            placed = joined[end - len(clip) : end]
            if rng.random() < _QUIETER_SHARE:
                placed *= 10 ** (-rng.uniform(0, _QUIETER_DB) / 20)
            if rng.random() < _CLICK_SHARE:
                size = rng.randint(1, round(_CLICK_SECONDS * self.sample_rate))
                click = _scale_to_snr(clip, _white_noise(size, rng), rng.uniform(*_CLICK_SNR_DB))
                placed[-size:] += click[: len(clip)]
        return joined

    def chain(
        self, clips: list[ndarray], pauses: list[float], rng: random.Random
    ) -> tuple[ndarray, list[int]]:
        """Put each clip after its pause, and add noise. Return the samples and each clip's end."""
        parts = []
        for clip, seconds in zip(clips, pauses):
            parts += [self._pause(clip, seconds, rng) if seconds else clip[:0], clip]
        ends = np.cumsum([len(part) for part in parts])[1::2]
        return self.add(np.concatenate(parts), rng), ends.tolist()

    def _pause(self, speech: ndarray, seconds: float, rng: random.Random) -> ndarray:
        """Return zeros, or noise from faint to nearly as loud as the speech."""
        size = max(round(seconds * self.sample_rate), 1)
        if rng.random() < _ZEROS_SHARE:
            return np.zeros(size, np.float32)
        is_recorded = self.recordings and rng.random() < _RECORDED_SHARE
        noise = self._recorded_noise(size, rng) if is_recorded else _coloured_noise(size, rng)
        return _scale_to_snr(speech, noise, rng.uniform(*_PAUSE_SNR_DB))

    def _recorded_noise(self, size: int, rng: random.Random) -> ndarray:
        path, seconds = rng.choice(self.recordings)
        duration = min(size / self.sample_rate, seconds)
        excerpt = Audio(path, rng.uniform(0, seconds - duration), duration)
        return np.resize(audio.load(excerpt, self.sample_rate), size)


def _white_noise(size: int, rng: random.Random) -> ndarray:
    return np.random.default_rng(rng.getrandbits(64)).standard_normal(size, np.float32)


def _coloured_noise(size: int, rng: random.Random) -> ndarray:
    """Draw noise between white and brown, whose power falls with the square of the frequency."""
    count = (1 << size.bit_length()) // 2 + 1
    frequencies = np.linspace(0, 1, count, dtype=np.float32).clip(min=0.005)
    spectrum = _white_noise(2 * count, rng).view(np.complex64) * frequencies ** -rng.random()
    return np.fft.irfft(spectrum, norm="ortho")[:size].astype(np.float32, copy=False)


def _scale_to_snr(speech: ndarray, noise: ndarray, decibels: float) -> ndarray:
    power = 10 ** (decibels / 10) * np.mean(noise**2)
    return np.float32(np.sqrt(np.mean(speech**2) / (power + 1e-20))) * noise
