"""Time the phases of each step, on the device's own clock."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from asr.engine import device
from asr.reporting.timing import PHASES, PhaseTime, RankTime

_TOTALS = ("train_total", "test_total")


class Timers:
    """Marks are only recorded in the step. `collect` reads them, and may wait for the device."""

    def __init__(self, where: torch.device) -> None:
        self._device = where
        self.annotate = False  # Whether phases also show as ranges in a profile.
        self._open: list[tuple[str, device.Mark, contextlib.ExitStack | None]] = []
        self.reset()

    def reset(self) -> None:
        self.steps = 0
        self.audio_seconds = self.padded_seconds = 0.0
        self._pending: list[tuple[str, int, device.Mark, device.Mark]] = []
        self._milliseconds: dict[str, list[float]] = {name: [] for name in PHASES + _TOTALS}

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._start(name)
        try:
            yield
        finally:
            self._stop()

    def switch(self, name: str) -> None:
        """End the innermost phase, and spend the rest of its block in another."""
        self._stop()
        self._start(name)

    def collect(self) -> None:
        for name, step, start, end in self._pending:
            values = self._milliseconds[name]
            values += [0.0] * (step + 1 - len(values))
            values[step] += device.milliseconds(start, end)
        self._pending.clear()

    def summary(self) -> RankTime:
        self.collect()
        train, validation = (sum(self._milliseconds[name]) for name in _TOTALS)
        phases = {}
        for name in PHASES:
            values = self._milliseconds[name] or [0.0]
            phases[name] = PhaseTime(
                mean_ms=sum(values) / max(self.steps, 1),
                p95_ms=float(np.percentile(values, 95)),
                share=100 * sum(values) / train,
            )
        return RankTime(
            phases=phases,
            train_ms=train,
            validation_ms=validation,
            audio_seconds=self.audio_seconds,
            padding_share=100
            * (self.padded_seconds - self.audio_seconds)
            / (self.padded_seconds or 1),
            peak_memory_mb=device.peak_memory_mb(self._device),
        )

    def _start(self, name: str) -> None:
        ranges = None
        if self.annotate and name not in _TOTALS:
            ranges = contextlib.ExitStack()
            ranges.enter_context(torch.profiler.record_function(name))
            if self._device.type == "cuda":
                # Unlike push and pop, these may end on the thread of the backward pass.
                ranges.callback(torch.cuda.nvtx.range_end, torch.cuda.nvtx.range_start(name))
        self._open.append((name, device.mark(self._device), ranges))

    def _stop(self) -> None:
        name, start, ranges = self._open.pop()
        self._pending.append((name, self.steps, start, device.mark(self._device)))
        if ranges:
            ranges.close()
