"""Decode a recording and cut it into overlapping windows, on the route's worker threads."""

import math
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.data.audio.resampling import resample_blocks
from asr.data.batching.examples import Example
from asr.data.features.frontend import Stage
from asr.data.utterance import Audio
from asr.inference.recordings import Recording, open_recording
from asr.inference.sound import Sound
from asr.inference.vad import Silero
from asr.inference.window_encoder import Row
from asr.support.errors import InputError
from asr.tasks.task import Task

_OVERLAP_SHARE, _LONGEST_OVERLAP_SECONDS = 1 / 3, 4.0
_SPLICE_SECONDS = 0.04
_USUAL_SECONDS = 10.0  # The guess at a file's length, before it is opened.
_LEAD_SECONDS = 1  # A decoder and a resampler settle within this long after a seek.


class Window(NamedTuple):
    samples: ndarray
    first_frame: int  # Counted in frames of emissions, from the start of the recording.
    is_last: bool

    @property
    def is_whole(self) -> bool:
        """True if the window is all of its recording."""
        return self.is_last and not self.first_frame


class Grid(NamedTuple):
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
        """Return the first sample of the window with this number."""
        return self.sample_at(number * self.hop_frames)

    def cut(self, blocks: Iterable[ndarray], first: int = 0, offset: int = 0) -> Iterator[Window]:
        """Yield the windows from number `first` on, given blocks that start at sample `offset`."""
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


def _faint_start(samples: ndarray) -> int:
    """Count the samples before the first that reaches a tenth of the peak."""
    magnitudes = abs(samples)
    return int((magnitudes >= magnitudes.max() / 10).argmax())


def _joined(blocks: list[ndarray]) -> ndarray:
    filled = [block for block in blocks if len(block)]
    return filled[0] if len(filled) == 1 else np.concatenate(blocks)


class Clip(NamedTuple):
    """The model runs a clip in one pass. A dataset module's own features have only a row."""

    row: Row
    samples: ndarray | None = None
    sound: Sound | None = None


class ReadyWindow(NamedTuple):
    clips: list[Clip]  # The window itself, or the speech that a detector finds in it.
    first_frame: int = 0
    is_whole: bool = True  # True if the window is all of its recording.
    is_context: bool = False  # True if it is run only to find where it joins its neighbour.
    join: int | None = None  # The frame at which it takes over, if it has been cut there.
    end_seconds: float = 0.0  # Where its audio ends in the recording.


class WindowSource(NamedTuple):
    """A source stands for one recording. Nothing is read until a worker advances `windows`."""

    windows: Generator[ReadyWindow, None, None]
    seconds: float  # An estimate.
    id: str | None = None  # Selects the hotwords, if they differ by utterance.
    language: str = ""  # The language that is given for this recording, if any.
    is_excerpt: bool = False  # True for a stream's audio, which is not cut as an utterance is.


class WindowCutter:
    def __init__(self, task: Task, window_seconds: float, vad: Silero | None = None) -> None:
        self._frontend, self.vad = task.frontend, vad
        self.grid = Grid(task.frontend.sample_rate, task.frame_seconds(), window_seconds)
        self._tail = task.tail_samples
        if window_seconds > (longest := task.frontend.window_seconds or math.inf):
            raise InputError(
                f"window_seconds is {window_seconds:g}, and this model takes {longest:g} s at "
                "once. Lower it, or leave it out."
            )

    def source(self, recording: Recording | Audio, sample_rate: int | None = None) -> WindowSource:
        """Make a recording's source. `sample_rate` is an array's rate, by default the model's."""
        rate = sample_rate or self.grid.sample_rate
        shape = getattr(recording, "shape", None)
        seconds = max(shape) / rate if shape else _USUAL_SECONDS
        return WindowSource(self.windows(recording, rate), seconds)

    def windows(
        self, recording: Recording | Audio, rate: int = 0, content: bytes | None = None
    ) -> Generator[ReadyWindow, None, None]:
        with open_recording(recording, rate, content) as (blocks, rate):
            for window in self.grid.cut(resample_blocks(blocks, rate, self.grid.sample_rate)):
                yield self._ready(window)

    def window_range(
        self, path: str, first: int, stop: int | None
    ) -> Generator[ReadyWindow, None, None]:
        """Yield a file's windows from number `first` to before `stop`, and one more each side."""
        grid, before = self.grid, max(first - 1, 0)
        # Whole seconds are whole samples at both rates.
        offset = max(grid.start_of(before) // grid.sample_rate - _LEAD_SECONDS, 0)
        with open_recording(Audio(path, offset), 0) as (blocks, rate):
            resampled = resample_blocks(blocks, rate, grid.sample_rate)
            windows = grid.cut(resampled, before, offset * grid.sample_rate)
            for number, window in enumerate(windows, before):
                yield self._ready(window)._replace(is_context=number < first or number == stop)
                if number == stop:
                    return

    def part(self, clip: Clip, first: int, last: int) -> Clip | None:
        """Cut out these frames, counted from a clip's start. Return None if they hold no audio.

        If the part begins or ends just inside a spliced pause, those few samples are left out,
        since even they would shift the normalisation.
        """
        assert clip.samples is not None and clip.sound
        grid, reach = self.grid, round(_SPLICE_SECONDS * self.grid.sample_rate)
        samples = clip.samples[grid.sample_at(first) : grid.sample_at(last)]
        if len(samples) > 2 * reach:
            start, end = _faint_start(samples[:reach]), _faint_start(samples[::-1][:reach])
            samples = samples[start : len(samples) - end]
        sound = clip.sound.between(first * grid.frame_seconds, last * grid.frame_seconds)
        if not len(samples):
            return None
        part, whole = self._clip(samples, clip.row.first_frame + first, sound), clip.row.example
        part.row.example.id, part.row.example.language = whole.id, whole.language
        return part

    def _clip(self, samples: ndarray, first_frame: int, sound: Sound) -> Clip:
        frontend, rate = self._frontend, self.grid.sample_rate
        padded = np.pad(samples, (0, self._tail)) if self._tail else samples
        inputs, num_frames = frontend.prepare(padded), frontend.num_frames(len(padded))
        example = Example(inputs=inputs, num_frames=num_frames, seconds=len(samples) / rate)
        end_seconds = (self.grid.sample_at(first_frame) + len(samples)) / rate
        return Clip(Row(example, Stage.AUDIO, first_frame, end_seconds), samples, sound)

    def _ready(self, window: Window) -> ReadyWindow:
        grid = self.grid
        ready = (
            self._as_one_clip(window) if self._frontend.window_seconds else self._as_clips(window)
        )
        end = grid.sample_at(window.first_frame) + len(window.samples)
        return ready._replace(end_seconds=end / grid.sample_rate)

    def _as_clips(self, window: Window) -> ReadyWindow:
        whole = self._whole(window)
        spans = self._speech_in(window) if self.vad else None
        clips = [whole] if spans is None else [self.part(whole, *span) for span in spans]
        return ReadyWindow(list(filter(None, clips)), window.first_frame, window.is_whole)

    def _whole(self, window: Window) -> Clip:
        sound = Sound.of(window.samples, self.grid.sample_rate)
        return self._clip(window.samples, window.first_frame, sound)

    def _speech_in(self, window: Window) -> list[list[int]]:
        assert self.vad
        seconds = self.vad.speech_in(window.samples, self.grid.sample_rate)
        return np.divide(seconds, self.grid.frame_seconds).round().astype(int).tolist()

    def _as_one_clip(self, window: Window) -> ReadyWindow:
        """Prepare a window for a model to which a part of it would cost as much as the whole."""
        first, last = self._own_frames(window)
        join, clip = window.first_frame + first, None
        if self.vad:
            speech = np.zeros_like(window.samples)
            for span in self._speech_in(window):
                kept = slice(*map(self.grid.sample_at, span))
                speech[kept] = window.samples[kept]
            window = window._replace(samples=speech)
        if not self.vad or window.samples.any():
            whole = self._whole(window)
            clip = whole if window.is_whole else self.part(whole, first, last)
        return ReadyWindow([clip] if clip else [], window.first_frame, window.is_whole, join=join)

    def _own_frames(self, window: Window) -> tuple[int, int]:
        """Cut a window at the quietest place of each overlap, which its neighbour finds too.

        An attention decoder misreads a window that starts within a word, and its times are too
        rough to join two windows by.
        """
        grid = self.grid

        def cut_from(frame: int) -> int:
            samples = window.samples[grid.sample_at(frame) :][: grid.sample_at(grid.overlap_frames)]
            seconds = Sound.of(samples, grid.sample_rate).quietest_seconds()
            return frame + round(seconds / grid.frame_seconds)

        end = math.ceil(grid.window_seconds / grid.frame_seconds)
        first = cut_from(0) if window.first_frame else 0
        return first, end if window.is_last else cut_from(grid.hop_frames)
