"""Cut a recording of any length into overlapping windows, whatever it sounds like."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

_OVERLAP_SHARE, _LONGEST_OVERLAP_SECONDS = 1 / 3, 4.0
_SPLICE_SECONDS = 0.04


class Window(NamedTuple):
    samples: ndarray
    first_frame: int  # Among the frames of emissions of the whole recording.
    is_last: bool

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its recording."""
        return self.is_last and not self.first_frame


@dataclass(frozen=True)
class Grid:
    """Windows start on frames of emissions, so that two windows share the frames of an overlap."""

    sample_rate: int
    frame_seconds: float
    window_seconds: float

    @property
    def overlap_frames(self) -> int:
        seconds = min(_OVERLAP_SHARE * self.window_seconds, _LONGEST_OVERLAP_SECONDS)
        return math.floor(seconds / self.frame_seconds)

    @property
    def hop_frames(self) -> int:
        return math.floor(self.window_seconds / self.frame_seconds) - self.overlap_frames

    @property
    def window_samples(self) -> int:
        return round(self.window_seconds * self.sample_rate)

    def sample_at(self, frame: int) -> int:
        return round(frame * self.frame_seconds * self.sample_rate)

    def start_of(self, number: int) -> int:
        """The first sample of the window with this number."""
        return self.sample_at(number * self.hop_frames)

    def cut(self, blocks: Iterable[ndarray], first: int = 0, offset: int = 0) -> Iterator[Window]:
        """The windows from number `first` on, of blocks that start at sample `offset`."""
        held, end, number, size = [], offset, first, self.window_samples
        for block in blocks:
            held.append(block)
            end += len(block)
            while end > (start := self.start_of(number)) + size:
                samples = _joined(held)[start - offset :]
                yield Window(samples[:size], number * self.hop_frames, is_last=False)
                held, offset, number = [samples], start, number + 1
        samples = _joined(held)[self.start_of(number) - offset :]
        yield Window(samples, number * self.hop_frames, is_last=True)

    def part(self, window: Window, first: int, last: int) -> Window:
        """The audio of these frames of a window, counted from its start.

        If it begins or ends just inside a spliced pause, those few samples are left out, since
        even they would shift the normalisation.
        """
        samples = window.samples[self.sample_at(first) : self.sample_at(last)]
        reach = round(_SPLICE_SECONDS * self.sample_rate)
        if len(samples) > 2 * reach:
            start, end = _faint_start(samples[:reach]), _faint_start(samples[::-1][:reach])
            samples = samples[start : len(samples) - end]
        return Window(samples, window.first_frame + first, is_last=False)


def _faint_start(samples: ndarray) -> int:
    """The number of samples before the first that reaches a tenth of the peak."""
    sizes = abs(samples)
    return int((sizes >= sizes.max() / 10).argmax())


def _joined(blocks: list[ndarray]) -> ndarray:
    filled = [block for block in blocks if len(block)]
    return filled[0] if len(filled) == 1 else np.concatenate(blocks)
