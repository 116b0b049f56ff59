"""Resample a whole recording, or a stream in chunks, with soxr."""

from collections.abc import Iterable, Iterator

import numpy as np
import soxr
from numpy import ndarray

from asr.support.errors import InputError

# Beyond these, a small file would resample to hours of audio, or need a filter of gigabytes.
LOWEST_RATE, HIGHEST_RATE = 1000, 1_000_000


def check_rate(rate: float, name: str) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise InputError(
            f"{name} is {rate:,} Hz, and the limits are {LOWEST_RATE:,} and {HIGHEST_RATE:,}. "
            "Correct it to the samples a second, such as 16000."
        )


def resample(samples: ndarray, rate: int, new_rate: int) -> ndarray:
    """Resample mono audio. Non-empty audio keeps at least one sample."""
    if rate == new_rate:
        return samples
    resampled = soxr.resample(samples, rate, new_rate)
    return resampled if len(resampled) else samples[:1]


def resample_blocks(blocks: Iterable[ndarray], rate: int, new_rate: int) -> Iterator[ndarray]:
    resampler = Resampler(rate, new_rate)
    yield from map(resampler.feed, blocks)
    yield resampler.finish()


class Resampler:
    """Resample float32 audio chunk by chunk, with the same result as `resample`."""

    def __init__(self, rate: int, new_rate: int) -> None:
        self._stream = soxr.ResampleStream(rate, new_rate, 1) if rate != new_rate else None
        self._first: ndarray | None = None  # It stands in for audio too short to resample.
        self._has_output = False

    def feed(self, samples: ndarray, last: bool = False) -> ndarray:
        if not self._stream:
            return samples
        if self._first is None and len(samples):
            self._first = samples[:1].copy()
        resampled = self._stream.resample_chunk(samples, last)
        self._has_output |= len(resampled) > 0
        return resampled

    def finish(self) -> ndarray:
        """Return the samples that the filter still holds."""
        resampled = self.feed(np.empty(0, np.float32), last=True)
        return resampled if self._has_output or self._first is None else self._first
