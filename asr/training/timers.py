"""Time the phases of each step, on the device's own clock."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from asr.distributed import device, memory
from asr.reporting.timing import PHASES, PhaseTime, RankTime
from asr.support.native import gpu

_TOTALS = ("train_total", "test_total")


class Timers:
    """Records time marks during a step. Only `collect` reads them, and may wait for the device."""

    def __init__(self, where: torch.device, peak_flops: float = 0.0) -> None:
        self._device, self._peak_flops = where, peak_flops
        self.annotate = False  # Whether phases also show as ranges in a profile.
        self._open: list[tuple[str, device.Mark, contextlib.ExitStack | None]] = []
        self.reset()

    def reset(self) -> None:
        self.steps = 0
        self.audio_seconds = self.padded_seconds = self.flops = 0.0
        self._forward_end: device.Mark | None = None
        self._passes = self._starved_passes = self.replayed_passes = 0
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
        padding = self.padded_seconds - self.audio_seconds
        return RankTime(
            phases=phases,
            train_ms=train,
            validation_ms=validation,
            audio_seconds=self.audio_seconds,
            padding_share=100 * padding / (self.padded_seconds or 1),
            peak_memory_mb=memory.peak_mb(self._device),
            flops_per_second=1e3 * self.flops / train,
            peak_flops_per_second=self._peak_flops,
            starved_share=100 * self._starved_passes / max(self._passes, 1),
            replayed_share=100 * self.replayed_passes / max(self._passes, 1),
            seconds_a_step=self.padded_seconds / max(self.steps, 1),
            fallbacks=dict(gpu.fallbacks),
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
        end = device.mark(self._device)
        self._pending.append((name, self.steps, start, end))
        self._note_pass(name, end)
        if ranges:
            ranges.close()

    def _note_pass(self, name: str, end: device.Mark) -> None:
        """Count a pass as starved if the GPU ends the model before the criterion is launched."""
        if name == "model_fwd":
            self._forward_end = end
        elif name == "crit_fwd" and self._forward_end is not None:
            self._passes += 1
            if self._device.type == "cuda":
                self._starved_passes += device.has_reached(self._forward_end)
            self._forward_end = None
