"""Resample inside an exported graph, as soxr does outside."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr.data.audio.resampling import resample

_REACH = 128  # soxr's filter has died away after this many samples at the lower rate.


class PolyphaseResampler:
    """Turns every `down` input samples into `up` output samples, with a filter for each output.

    soxr treats the first few samples in a way of its own, and may round the length the other way.
    """

    def __init__(self, rate: int, new_rate: int) -> None:
        # A rate such as 44,101 has so many phases that their filters would take gigabytes. Rounding
        # it to 25 Hz changes the speed by about 0.1% at most.
        if rate * new_rate // math.gcd(rate, new_rate) ** 2 > 2**22:
            rate, new_rate = round(rate / 25), round(new_rate / 25)
        common = math.gcd(rate, new_rate)
        self.down, self.up = down, up = rate // common, new_rate // common
        periods = -(-_REACH // min(down, up))
        self.reach = periods * down
        # The weight of an input sample is what an impulse there leaves in the middle period.
        impulses = np.eye(2 * self.reach + down, dtype=np.float32)
        weights = [resample(row, down, up)[periods * up :][:up] for row in impulses]
        self.filters = torch.from_numpy(np.stack(weights, 1))[:, None]

    def __call__(self, audio: Tensor) -> Tensor:
        """Resample [batch, samples]."""
        count = (2 * audio.shape[1] * self.up + self.down) // (2 * self.down)
        padded = F.pad(audio, (self.reach, self.reach + self.down))
        phases = F.conv1d(padded[:, None], self.filters, stride=self.down)
        # PyTorch 2.11 cannot tell the length of a slice here when it exports.
        return phases.transpose(1, 2).flatten(1).index_select(1, torch.arange(count))
