"""Run the windows of recordings through a model, in batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from asr.data import audio
from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.inference.recordings import Recording, open_recording
from asr.inference.windows import Window, cut_windows
from asr.runs import search
from asr.support.errors import InputError
from asr.system.system import System

_BATCH_SECONDS = 100
# oneDNN keeps code and buffers for each shape that it meets, so on a CPU the shapes must be few.
_CPU_ROWS = 4
_COARSER = 4


class Heard(NamedTuple):
    """What the model made of one window."""

    keep: tuple[float, float]
    times: ndarray  # [frames, 2]: each frame's start and end, in seconds
    scored: search.Scored
    path: list[int]


class Listener:
    def __init__(self, system: System, window_seconds: float) -> None:
        self.system, self.window_seconds = system, window_seconds
        self.sample_rate, self._frame_seconds = system.frontend.sample_rate, system.frame_seconds()
        system.frontend.frame_multiple *= _COARSER

    def listen(
        self, recordings: Iterable[Recording], sample_rate: int | None
    ) -> Iterator[Heard | InputError | None]:
        """Each recording's windows, and after them None or its error."""
        waiting: list[Window | InputError | None] = []
        seconds = 0.0
        for item in self._windows(recordings, sample_rate):
            waiting.append(item)
            seconds += len(item.samples) / self.sample_rate if isinstance(item, Window) else 0
            if seconds >= _BATCH_SECONDS:
                yield from self._hear(waiting)
                waiting, seconds = [], 0.0
        yield from self._hear(waiting)

    def _windows(
        self, recordings: Iterable[Recording], sample_rate: int | None
    ) -> Iterator[Window | InputError | None]:
        for recording in recordings:
            try:
                with open_recording(recording, sample_rate or self.sample_rate) as (blocks, rate):
                    for window in cut_windows(blocks, rate, self.window_seconds):
                        samples = audio.resample(window.samples, rate, self.sample_rate)
                        yield window._replace(samples=samples)
                yield None
            except InputError as error:
                yield error

    def _hear(
        self, items: Sequence[Window | InputError | None]
    ) -> Iterator[Heard | InputError | None]:
        """Run the windows among these items, those of similar length together."""
        windows = {i: each for i, each in enumerate(items) if isinstance(each, Window)}
        order = sorted(windows, key=lambda i: -len(windows[i].samples))
        heard: dict[int, Heard] = {}
        while order:
            shortest = len(windows[order[0]].samples) * 2 // 3
            chosen = [i for i in order if len(windows[i].samples) >= shortest]
            chosen = chosen[: _CPU_ROWS if self.system.device.type == "cpu" else None]
            heard |= dict(zip(chosen, self._run([windows[i] for i in chosen])))
            order = order[len(chosen) :]
        for number, item in enumerate(items):
            yield heard[number] if isinstance(item, Window) else item

    @torch.no_grad()
    def _run(self, windows: list[Window]) -> Iterator[Heard]:
        system, frontend, no_target = self.system, self.system.frontend, torch.zeros(0).long()
        examples = [
            Example(
                0,
                "",
                "",
                no_target,
                frontend.prepare(each.samples),
                frontend.num_frames(len(each.samples)),
            )
            for each in windows
        ]
        batch = Batch(examples, frontend)
        emissions = system.emit(batch, batch.features(frontend, system.device))[0][1]
        lengths = system.output_lengths(batch)
        paths = system.criterion.best_paths(emissions, lengths.to(emissions.device)).tolist()
        rows = search.path_scores(system.criterion, emissions, lengths)
        for window, scored, path in zip(windows, rows, paths):
            edges = np.arange(len(scored.frames) + 1) * self._frame_seconds
            edges = window.start + edges.clip(max=len(window.samples) / self.sample_rate)
            times = np.column_stack([edges[:-1], edges[1:]])
            yield Heard(window.keep, times, scored, path[: len(times)])
