"""Band-limited resampling by a windowed sinc, with one filter for each phase of the output."""

import functools
import math

import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

_ZERO_CROSSINGS = 16  # On each side.
_BANDWIDTH = 0.99  # Of the lower Nyquist frequency.


def resample(samples: ndarray, rate: int, new_rate: int) -> ndarray:
    if rate == new_rate:
        return samples
    # A rate such as 44,101 has so many phases that their filters would take gigabytes. Rounding it
    # to 25 Hz changes the speed by about 0.1% at most.
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 > 2**22:
        rate, new_rate = round(rate / 25), round(new_rate / 25)
    common = math.gcd(rate, new_rate)
    taken, given = rate // common, new_rate // common
    filters, reach = _filters(taken, given)
    padded = F.pad(torch.from_numpy(samples), (reach, reach + taken))
    phases = F.conv1d(padded[None, None], filters, stride=taken)[0]
    return phases.T.flatten()[: -(-len(samples) * given // taken)].numpy()


@functools.lru_cache(maxsize=32)
def _filters(taken: int, given: int) -> tuple[Tensor, int]:
    """Filters that make `given` samples of each `taken`, and how far they reach beyond those."""
    cutoff = _BANDWIDTH * min(given / taken, 1)  # In zero crossings a sample.
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    inputs = torch.arange(-reach, taken + reach, dtype=torch.float64)
    outputs = torch.arange(given, dtype=torch.float64) * taken / given
    crossings = ((inputs - outputs[:, None]) * cutoff).clamp(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    hann = (1 + torch.cos(math.pi * crossings / _ZERO_CROSSINGS)) / 2
    return (cutoff * crossings.sinc() * hann).float()[:, None], reach
