"""Measure how loud a window is over time, and where its sound is steady, as hiss and hum are.

These are only evidence. `review.py` weighs them against the model's words.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.support.runs import runs_of

STEP_SECONDS = 0.02
SILENCE_DB = -140.0  # Only a constant signal has a level below this.
_BAND_EDGES_HZ = (100, 600, 1200, 2200, 4000)
_SMOOTHING_STEPS = 5
# Sound is steady where no band leaves a range of so many dB for so many steps.
_STEADY_DB, _STEADY_STEPS = 5.0, 20
_SYLLABLE_STEPS = 5
_PAUSE_DB = 60  # Sound that is this far below the loudest is as good a pause as any.


class Sound(NamedTuple):
    bands: ndarray  # [bands, steps], in dB.
    levels: ndarray  # [steps], in dB and smoothed.
    steady: list[list[int]]  # The first step, and the last + 1, of each steady stretch.

    @classmethod
    def of(cls, samples: ndarray, rate: int) -> "Sound":
        size = round(STEP_SECONDS * rate)
        steps = samples[: len(samples) // size * size].reshape(-1, size)
        if len(steps) <= _SMOOTHING_STEPS:  # Too short to tell, unless it is all one value.
            level, steady = (-np.inf, [[0, 1]]) if np.ptp(samples) == 0 else (0.0, [])
            return cls(np.zeros((1, 1)), np.full(1, level), steady)
        powers = _without_clicks(_band_powers(steps, rate))
        smooth = _decibels(_sliding(np.add, powers, _SMOOTHING_STEPS) / _SMOOTHING_STEPS)
        bands, length = smooth[:-1], min(_STEADY_STEPS, smooth.shape[1])
        ranges = _sliding(np.maximum, bands, length) - _sliding(np.minimum, bands, length)
        is_steady = ranges.max(0) < _STEADY_DB
        is_covered = np.convolve(is_steady, np.ones(length + _SMOOTHING_STEPS - 1)) > 0
        levels = np.pad(smooth[-1], _SMOOTHING_STEPS // 2, "edge")
        return cls(_decibels(powers)[:-1], levels, runs_of(is_covered))

    def between(self, start_seconds: float, end_seconds: float) -> "Sound":
        first = min(round(start_seconds / STEP_SECONDS), len(self.levels) - 1)
        last = min(max(round(end_seconds / STEP_SECONDS), first + 1), len(self.levels))
        inside = ([max(start, first) - first, min(end, last) - first] for start, end in self.steady)
        steady = [[start, end] for start, end in inside if end - start >= _STEADY_STEPS]
        return Sound(self.bands[:, first:last], self.levels[first:last], steady)

    def quietest_seconds(self, first: int = 0, last: int | None = None) -> float:
        """Return the middle of the likeliest pause in these steps: a quiet one in a quiet place."""
        levels = self.levels[first:last].clip(min=self.levels[first:last].max() - _PAUSE_DB)
        reach = _STEADY_STEPS // 2
        padded = np.pad(levels, reach, constant_values=levels.max())
        around = _sliding(np.add, padded[None], 2 * reach + 1)[0] / (2 * reach + 1)
        return (first + int((levels + 2 * around).argmin()) + 0.5) * STEP_SECONDS

    def rhythm(self, first: int, last: int) -> float:
        """Measure, in standard deviations, how much these steps vary like syllables, not noise.

        Steps of steady noise are uncorrelated. Under speech, even speech far below the noise, a
        band's level correlates with the next few steps. A drift correlates with later ones too.
        """
        bands = self.bands[:, first:last]
        if (count := bands.shape[1]) <= 2 * _SYLLABLE_STEPS:
            return 0.0
        # The few steps at a splice must not count for more than others.
        bands = bands.clip(*np.quantile(bands, [0.1, 0.9], axis=1, keepdims=True))
        bands = (bands - bands.mean(1, keepdims=True)) / (bands.std(1, keepdims=True) + 0.01)
        lags = range(1, 2 * _SYLLABLE_STEPS + 1)
        correlations = np.array([(bands[:, lag:] * bands[:, :-lag]).mean(1) for lag in lags])
        near, far = correlations.reshape(2, _SYLLABLE_STEPS, -1).mean(1)
        excess = (near - far.clip(min=0)).clip(min=0)
        return float(np.linalg.norm(excess) * np.sqrt(count * _SYLLABLE_STEPS))


def _decibels(powers: ndarray) -> ndarray:
    """Convert to dB, with a floor that keeps an empty band's rounding errors from counting."""
    return 10 * np.log10(powers + 1e-7 * powers[-1] + 10 ** (SILENCE_DB / 10 - 1))


def _band_powers(steps: ndarray, rate: int) -> ndarray:
    """Turn [steps, samples] into powers [bands + 1, steps]. The last row covers all bands."""
    size = steps.shape[1]
    taper = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size)
    tapered = steps - steps.mean(1, keepdims=True)
    tapered *= taper
    # Each frequency's real and imaginary part. Without a norm, NumPy takes five times as long.
    parts = np.fft.rfft(tapered, norm="forward").astype(np.complex64, copy=False).view(np.float32)
    parts *= parts
    edges = [2 * round(hz * STEP_SECONDS) for hz in _BAND_EDGES_HZ if 2 * hz < rate]
    # Most noise falls with frequency. Evened out, its band's power varies less by chance.
    weights = (np.arange(parts.shape[1]) // 2 / size).astype(np.float32)
    bands = map(slice, edges, [*edges[1:], None])
    powers = [np.einsum("ij,j->i", parts[:, band], weights[band]) for band in bands]
    return np.stack([*powers, np.einsum("ij->i", parts[:, edges[0] :])])


def _without_clicks(tracks: ndarray) -> ndarray:
    """Cap each step at twice the louder of its second neighbours, since speech lasts longer."""
    padded = np.pad(tracks, ((0, 0), (2, 2)))
    return np.minimum(tracks, 2 * np.maximum(padded[:, :-4], padded[:, 4:]))


def _sliding(operation: np.ufunc, tracks: ndarray, size: int) -> ndarray:
    """Reduce each run of `size` steps in [tracks, steps]."""
    shifted = np.lib.stride_tricks.sliding_window_view(tracks, tracks.shape[1] - size + 1, axis=1)
    return operation.reduce(shifted, 1)
