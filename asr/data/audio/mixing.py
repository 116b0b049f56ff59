"""Turn decoded samples into mono, alike for a whole file and for a stream in pieces of any size."""

import functools

import numpy as np
from numpy import ndarray

from asr.support.log import log

_BLOCK = 512  # Samples. Each block is judged whole, so a stream may wait for the rest of one.
# Channels cancel where, over the last so many blocks, their mean has less than this share of the
# power that it would have if they were unrelated.
_MEMORY_BLOCKS, _CANCELLED_SHARE = 256, 0.1
# Floats may be on the scale of 16-bit or 32-bit integers, so size alone condemns only a sample
# above the second of these. One above the first is absurd if it also dwarfs its block.
_FAR_OVER_FULL_SCALE, _LARGEST, _DWARFS = 8.0, 2.0**31, 100

_has_warned_of_cancelling = False


def to_mono(samples: ndarray, name: str) -> ndarray:
    """Mix a whole recording of [samples, channels]."""
    return Mixer(name).feed(samples, last=True)


class Mixer:
    """Takes the mean of the channels, or the first channel where the mean would cancel the sound.

    An absurd sample becomes zero. Its power would overflow, or would make all speech near it
    faint once that is normalised.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._held = np.empty((0, 1), np.float32)  # The start of the next block.
        self._num_given = 0  # Of the held samples, which could be passed on early.
        self._margins = np.zeros(_MEMORY_BLOCKS - 1)  # Each recent block's power above the share.

    def feed(self, samples: ndarray, last: bool = False) -> ndarray:
        """Take finite float32 [samples, channels], and return the mono samples that are ready."""
        if len(self._held) and len(samples):
            if samples.shape[1] != self._held.shape[1]:  # The block ends where the channels change.
                return np.concatenate([self.finish(), self.feed(samples, last)])
            samples = np.concatenate([self._held, samples])
        samples = samples if len(samples) else self._held
        whole = len(samples) if last else len(samples) // _BLOCK * _BLOCK
        given, self._held = self._num_given, samples[whole:].copy()
        is_plain = samples.shape[1] == 1 and not _is_over_scale(self._held)
        self._num_given = len(self._held) if is_plain else max(given - whole, 0)
        ready = samples[: whole + self._num_given]
        return self._mix(_without_absurd(ready) if _is_over_scale(ready) else ready)[given:]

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
    whole = len(samples) // _BLOCK * _BLOCK
    parts = [samples[:whole].reshape(-1, _BLOCK * samples[0].size), samples[whole:].reshape(1, -1)]
    return np.concatenate([np.einsum("ij,ij->i", part, part) for part in parts if part.size])


def _without_absurd(samples: ndarray) -> ndarray:
    sizes = abs(samples)
    whole = len(sizes) // _BLOCK * _BLOCK
    parts = [sizes[:whole].reshape(-1, _BLOCK, sizes.shape[1]), sizes[None, whole:]]
    usual = np.concatenate([np.quantile(part, 0.9, axis=1) for part in parts if part.size])
    limits = (_DWARFS * usual.astype(float)).clip(_FAR_OVER_FULL_SCALE, _LARGEST).repeat(_BLOCK, 0)
    return np.where(sizes > limits[: len(sizes)], np.float32(0), samples)
