"""soxr's resampling as a convolution, which an exported graph can hold."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr.data.audio.resampling import resample

_REACH = 128  # soxr's filter has died away after this many samples at the lower rate.


class PolyphaseResampler:
    """Makes `given` samples of each `taken`, with one filter for each of them.

    soxr treats the first few samples in a way of its own, and may round the length the other way.
    """

    def __init__(self, rate: int, new_rate: int) -> None:
        # A rate such as 44,101 has so many phases that their filters would take gigabytes. Rounding
        # it to 25 Hz changes the speed by about 0.1% at most.
        if rate * new_rate // math.gcd(rate, new_rate) ** 2 > 2**22:
            rate, new_rate = round(rate / 25), round(new_rate / 25)
        common = math.gcd(rate, new_rate)
        self.taken, self.given = taken, given = rate // common, new_rate // common
        periods = -(-_REACH // min(taken, given))
        self.reach = periods * taken
        # The weight of an input sample is what an impulse there leaves in the middle period.
        impulses = np.eye(2 * self.reach + taken, dtype=np.float32)
        weights = [resample(row, taken, given)[periods * given :][:given] for row in impulses]
        self.filters = torch.from_numpy(np.stack(weights, 1))[:, None]

    def __call__(self, audio: Tensor) -> Tensor:
        """Resample [batch, samples]."""
        count = (2 * audio.shape[1] * self.given + self.taken) // (2 * self.taken)
        padded = F.pad(audio, (self.reach, self.reach + self.taken))
        phases = F.conv1d(padded[:, None], self.filters, stride=self.taken)
        # PyTorch 2.11 cannot tell the length of a slice here when it exports.
        return phases.transpose(1, 2).flatten(1).index_select(1, torch.arange(count))
