"""Band-limited resampling by a windowed sinc, with one filter for each phase of the output."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

_ZERO_CROSSINGS = 16  # On each side.
_BANDWIDTH = 0.99  # Of the lower Nyquist frequency.


class Sinc(NamedTuple):
    """Filters that make `given` samples of each `taken`, and how far they reach beyond those."""

    taken: int
    given: int
    filters: Tensor
    reach: int

    def resample(self, audio: Tensor) -> Tensor:
        """Of [batch, samples]."""
        count = (audio.shape[1] * self.given + self.taken - 1) // self.taken
        return self.convolve(F.pad(audio, (self.reach, self.reach + self.taken)))[:, :count]

    def convolve(self, padded: Tensor) -> Tensor:
        return F.conv1d(padded[:, None], self.filters, stride=self.taken).mT.flatten(1)


def resample(samples: ndarray, rate: int, new_rate: int) -> ndarray:
    if rate == new_rate:
        return samples
    return sinc_between(rate, new_rate).resample(torch.from_numpy(samples)[None])[0].numpy()


class Resampler:
    """It gives what `resample` does, of samples that come in pieces."""

    def __init__(self, rate: int, new_rate: int) -> None:
        self._sinc, self._is_needed = sinc_between(rate, new_rate), rate != new_rate
        self._held = np.zeros(self._sinc.reach, np.float32)

    def feed(self, samples: ndarray) -> ndarray:
        if not self._is_needed:
            return samples
        sinc, self._held = self._sinc, np.concatenate([self._held, samples])
        if len(self._held) < sinc.filters.shape[2]:
            return samples[:0]
        made = sinc.convolve(torch.from_numpy(self._held)[None])[0].numpy()
        self._held = self._held[len(made) // sinc.given * sinc.taken :]
        return made

    def finish(self) -> ndarray:
        taken, given, _, reach = self._sinc
        owed = math.ceil((len(self._held) - reach) * given / taken)
        return self.feed(np.zeros(reach + taken, np.float32))[:owed]


@functools.lru_cache(maxsize=32)
def sinc_between(rate: int, new_rate: int) -> Sinc:
    # A rate such as 44,101 has so many phases that their filters would take gigabytes. Rounding it
    # to 25 Hz changes the speed by about 0.1% at most.
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 > 2**22:
        rate, new_rate = round(rate / 25), round(new_rate / 25)
    common = math.gcd(rate, new_rate)
    taken, given = rate // common, new_rate // common
    cutoff = _BANDWIDTH * min(given / taken, 1)  # In zero crossings a sample.
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    inputs = torch.arange(-reach, taken + reach, dtype=torch.float64)
    outputs = torch.arange(given, dtype=torch.float64) * taken / given
    crossings = ((inputs - outputs[:, None]) * cutoff).clamp(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    hann = (1 + torch.cos(math.pi * crossings / _ZERO_CROSSINGS)) / 2
    return Sinc(taken, given, (cutoff * crossings.sinc() * hann).float()[:, None], reach)
