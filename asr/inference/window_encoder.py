"""Run the windows of recordings through a model, in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from numpy import ndarray

from asr.data import audio
from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.decoding.decoder import Decoder, Hypothesis, UtteranceScores, path_scores
from asr.inference.cutting.silero import Silero
from asr.inference.cutting.windows import Window, cut_windows
from asr.inference.recordings import Recording, open_recording
from asr.inference.wording import frame_times
from asr.support.errors import InputError
from asr.system.system import System

_BATCH_SECONDS = 100
# oneDNN keeps code and buffers for each shape that it meets, so on a CPU the shapes must be few.
_CPU_ROWS = 4
_COARSER = 4


class WindowEmissions(NamedTuple):
    keep: tuple[float, float]  # As its `Window` has it.
    times: ndarray  # [frames, 2]: each frame's start and end, in seconds
    scores: UtteranceScores
    hypotheses: list[Hypothesis]  # Empty without a decoder.


class WindowEncoder:
    def __init__(self, system: System, window_seconds: float, vad: Silero | None = None) -> None:
        self.system, self.window_seconds, self._vad = system, window_seconds, vad
        self.sample_rate, self._frame_seconds = system.frontend.sample_rate, system.frame_seconds()
        self.before_batch: Callable[[float], None] | None = None
        system.frontend.frame_multiple *= _COARSER

    def encode(
        self, recordings: Iterable[Recording], sample_rate: int | None, decoder: Decoder | None
    ) -> Iterator[WindowEmissions | InputError | None]:
        """Each recording's windows, and after them None or its error."""
        waiting: list[Window | InputError | None] = []
        seconds = 0.0
        for item in self._windows(recordings, sample_rate):
            waiting.append(item)
            seconds += len(item.samples) / self.sample_rate if isinstance(item, Window) else 0
            if seconds >= _BATCH_SECONDS:
                yield from self._in_batches(waiting, decoder)
                waiting, seconds = [], 0.0
        yield from self._in_batches(waiting, decoder)

    def _windows(
        self, recordings: Iterable[Recording], sample_rate: int | None
    ) -> Iterator[Window | InputError | None]:
        for recording in recordings:
            try:
                with open_recording(recording, sample_rate or self.sample_rate) as (blocks, rate):
                    for window in cut_windows(blocks, rate, self.window_seconds):
                        samples = audio.resample(window.samples, rate, self.sample_rate)
                        window = window._replace(samples=samples)
                        if self._vad:
                            yield from self._vad.speech_in(window, self.sample_rate)
                        else:
                            yield window
                yield None
            except InputError as error:
                yield error

    def _in_batches(
        self, items: Sequence[Window | InputError | None], decoder: Decoder | None
    ) -> Iterator[WindowEmissions | InputError | None]:
        """Run the windows among these items, those of similar length together."""
        windows = {place: item for place, item in enumerate(items) if isinstance(item, Window)}
        order = sorted(windows, key=lambda place: -len(windows[place].samples))
        results: dict[int, WindowEmissions] = {}
        while order:
            if self.before_batch:
                self.before_batch(next(iter(windows.values())).start)
            shortest = len(windows[order[0]].samples) * 2 // 3
            chosen = [place for place in order if len(windows[place].samples) >= shortest]
            chosen = chosen[: _CPU_ROWS if self.system.device.type == "cpu" else None]
            results.update(zip(chosen, self._run([windows[place] for place in chosen], decoder)))
            order = order[len(chosen) :]
        for place, item in enumerate(items):
            yield results[place] if isinstance(item, Window) else item

    @torch.no_grad()
    def _run(self, windows: list[Window], decoder: Decoder | None) -> Iterator[WindowEmissions]:
        system, frontend = self.system, self.system.frontend
        examples = [
            Example(inputs=frontend.prepare(samples), num_frames=frontend.num_frames(len(samples)))
            for samples, _, _ in windows
        ]
        batch = Batch(examples, frontend)
        _, emissions = system.emit(batch, batch.features(frontend, system.device))["final"]
        lengths = system.output_lengths(batch)
        decoded = decoder.decode(emissions, lengths) if decoder else iter(())
        for window, scores in zip(windows, path_scores(system.criterion, emissions, lengths)):
            end = window.start + len(window.samples) / self.sample_rate
            times = frame_times(window.start, len(scores.frames), self._frame_seconds, end)
            yield WindowEmissions(window.keep, times, scores, next(decoded, []))
