"""The workers' share of the route: decode a recording, cut it, and prepare each window."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from asr.data.audio.resampling import resample_blocks
from asr.data.batching.examples import Example
from asr.data.features.frontend import Stage
from asr.data.utterance import Audio
from asr.inference.cutting.silero import Silero
from asr.inference.cutting.sound import Sound
from asr.inference.cutting.windows import Grid, Window
from asr.inference.recordings import Recording, open_recording
from asr.inference.window_encoder import Row
from asr.system.streaming import tail_samples
from asr.system.system import System

_USUAL_SECONDS = 10.0  # The guess at a file's length, before it is opened.
_LEAD_SECONDS = 1  # A decoder and a resampler settle within this long after a seek.


class Clip(NamedTuple):
    """Audio that the model gets at once. A dataset module's own features have only a row."""

    row: Row
    window: Window | None = None
    sound: Sound | None = None


class ReadyWindow(NamedTuple):
    clips: list[
        Clip
    ]  # The window itself, or the speech that a voice activity detector finds in it.
    first_frame: int = 0
    is_whole: bool = True  # Whether it is all of its recording.
    is_context: bool = False  # Whether it is run only to find where it joins its neighbour.


class WindowSource(NamedTuple):
    """One recording. Nothing is read until a worker advances `windows`."""

    windows: Generator[ReadyWindow, None, None]
    seconds: float  # An estimate.
    id: str | None = None  # For hotwords that differ by utterance.


class WindowCutter:
    def __init__(self, system: System, window_seconds: float, vad: Silero | None = None) -> None:
        self._frontend, self.vad = system.frontend, vad
        self.grid = Grid(system.frontend.sample_rate, system.frame_seconds(), window_seconds)
        self._tail = tail_samples(system.model, self.grid.sample_rate)

    def source(self, recording: Recording | Audio, sample_rate: int | None = None) -> WindowSource:
        """`sample_rate` is that of an array, by default the model's."""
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

    def some_windows(
        self, path: str, first: int, stop: int | None
    ) -> Generator[ReadyWindow, None, None]:
        """The windows of a file from number `first` to before `stop`, and one more on each side."""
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
        """These frames of a clip, or None if they hold no audio."""
        assert clip.window and clip.sound
        window, frame_seconds = self.grid.part(clip.window, first, last), self.grid.frame_seconds
        sound = clip.sound.between(first * frame_seconds, last * frame_seconds)
        return self._clip(window, sound) if len(window.samples) else None

    def _clip(self, window: Window, sound: Sound) -> Clip:
        frontend, rate, samples = self._frontend, self.grid.sample_rate, window.samples
        padded = np.pad(samples, (0, self._tail)) if self._tail else samples
        example = Example(
            inputs=frontend.prepare(padded), num_frames=frontend.num_frames(len(padded))
        )
        example.seconds = len(samples) / rate
        end_seconds = (self.grid.sample_at(window.first_frame) + len(samples)) / rate
        row = Row(example, Stage.AUDIO, window.first_frame, end_seconds)
        return Clip(row, window, sound)

    def _ready(self, window: Window) -> ReadyWindow:
        grid = self.grid
        clips = [whole := self._clip(window, Sound.of(window.samples, grid.sample_rate))]
        if self.vad:
            seconds = self.vad.speech_in(window.samples, grid.sample_rate)
            spans = np.divide(seconds, grid.frame_seconds).round().astype(int).tolist()
            clips = [part for span in spans if (part := self.part(whole, *span))]
        return ReadyWindow(clips, window.first_frame, window.is_whole)
