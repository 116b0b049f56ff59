"""Mix decoded samples to mono. A whole file and a stream in chunks of any size mix the same."""

import functools

import numpy as np
from numpy import ndarray

from asr.support.log import log

_BLOCK = 512  # Samples. Each block is judged whole, so a stream may wait for the rest of one.
# Channels cancel where, over the last _MEMORY_BLOCKS, their mean has less than _CANCELLED_SHARE of
# the power that it would have if they were uncorrelated.
_MEMORY_BLOCKS, _CANCELLED_SHARE = 256, 0.1
# Floats may be on the scale of 16-bit or 32-bit integers, so only a sample above _LARGEST is always
# an outlier. A sample above _FAR_OVER_FULL_SCALE is one if it also far exceeds its block's level.
_FAR_OVER_FULL_SCALE, _LARGEST, _OUTLIER_RATIO = 8.0, 2.0**31, 100

_has_warned_of_cancelling = False


def to_mono(samples: ndarray, name: str) -> ndarray:
    """Mix a whole recording of [samples, channels]."""
    return Mixer(name).feed(samples, last=True)


class Mixer:
    """Average the channels, or take the first channel where the mean would cancel the sound.

    An outlier sample becomes zero. Its power would overflow, or would make all speech near it
    faint once that is normalised.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._held = np.empty((0, 1), np.float32)  # The start of the next block.
        self._num_returned = 0  # How many of the held samples were returned early.
        self._margins = np.zeros(_MEMORY_BLOCKS - 1)  # Each recent block's power above the share.

    def feed(self, samples: ndarray, last: bool = False) -> ndarray:
        """Take finite float32 [samples, channels], and return the mono samples that are ready."""
        if len(self._held) and len(samples):
            if samples.shape[1] != self._held.shape[1]:  # The block ends where the channels change.
                return np.concatenate([self.finish(), self.feed(samples, last)])
            samples = np.concatenate([self._held, samples])
        samples = samples if len(samples) else self._held
        end = len(samples) if last else len(samples) // _BLOCK * _BLOCK
        returned, self._held = self._num_returned, samples[end:].copy()
        is_plain = samples.shape[1] == 1 and not _is_over_scale(self._held)
        self._num_returned = len(self._held) if is_plain else max(returned - end, 0)
        ready = samples[: end + self._num_returned]
        return self._mix(_zero_outliers(ready) if _is_over_scale(ready) else ready)[returned:]

    def finish(self) -> ndarray:
        return self.feed(self._held[:0], last=True)

    def _mix(self, samples: ndarray) -> ndarray:
        num_channels = samples.shape[1]
        if num_channels == 1 or not len(samples):
            return np.ascontiguousarray(samples[:, 0])
        # NumPy's mean along so short an axis takes longer than decoding an MP3, and a matrix
        # product would start BLAS's threads in every loader worker.
        mean = functools.reduce(np.add, samples.T) / num_channels
        margins = _block_powers(mean) - _CANCELLED_SHARE * _block_powers(samples) / num_channels**2
        margins = np.concatenate([self._margins, margins])
        self._margins = margins[1 - _MEMORY_BLOCKS :]
        cancels = np.lib.stride_tricks.sliding_window_view(margins, _MEMORY_BLOCKS).sum(1) < 0
        if not cancels.any():
            return mean
        self._warn()
        return np.where(cancels.repeat(_BLOCK)[: len(mean)], samples[:, 0], mean)

    def _warn(self) -> None:
        global _has_warned_of_cancelling
        if not _has_warned_of_cancelling:
            _has_warned_of_cancelling = True
            log.warning(
                f"The channels of {self._name} are in opposite phase and would cancel, so its "
                "first channel is read there, as in any other such recording."
            )


def _is_over_scale(samples: ndarray) -> bool:
    return max(samples.max(initial=0), -samples.min(initial=0)) > _FAR_OVER_FULL_SCALE


def _block_powers(samples: ndarray) -> ndarray:
    end = len(samples) // _BLOCK * _BLOCK
    parts = [samples[:end].reshape(-1, _BLOCK * samples[0].size), samples[end:].reshape(1, -1)]
    return np.concatenate([np.einsum("ij,ij->i", part, part) for part in parts if part.size])


def _zero_outliers(samples: ndarray) -> ndarray:
    magnitudes = abs(samples)
    end = len(magnitudes) // _BLOCK * _BLOCK
    parts = [magnitudes[:end].reshape(-1, _BLOCK, magnitudes.shape[1]), magnitudes[None, end:]]
    levels = np.concatenate([np.quantile(part, 0.9, axis=1) for part in parts if part.size])
    limits = (_OUTLIER_RATIO * levels.astype(float)).clip(_FAR_OVER_FULL_SCALE, _LARGEST)
    return np.where(magnitudes > limits.repeat(_BLOCK, 0)[: len(samples)], np.float32(0), samples)
