"""Resampling with soxr, of a whole recording or of one that arrives in pieces."""

import numpy as np
import soxr
from numpy import ndarray


def resample(samples: ndarray, rate: int, new_rate: int) -> ndarray:
    """Resample mono audio. Audio that has a sample keeps at least one."""
    if rate == new_rate:
        return samples
    resampled = soxr.resample(samples, rate, new_rate)
    return resampled if len(resampled) else samples[:1]


class Resampler:
    """Gives the same samples as `resample`, for float32 audio that arrives in pieces."""

    def __init__(self, rate: int, new_rate: int) -> None:
        self._stream = soxr.ResampleStream(rate, new_rate, 1) if rate != new_rate else None

    def feed(self, samples: ndarray) -> ndarray:
        return self._stream.resample_chunk(samples) if self._stream else samples

    def finish(self) -> ndarray:
        """Return the samples that the filter still holds."""
        nothing = np.empty(0, np.float32)
        return self._stream.resample_chunk(nothing, last=True) if self._stream else nothing
