"""Measure training: time each step's phases on the device's own clock, and count its FLOPs."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.features.frontend import Stage
from asr.distributed import device, memory
from asr.reporting.timing import PHASES, PhaseTime, RankTime
from asr.support.native import gpu
from asr.tasks.task import Task
from asr.training.parameters import Rule, apply_freezing

_TOTALS = ("train_total", "test_total")
# The lengths at which FLOPs are counted, in steps of 8 frames. The usual strides divide them all.
_STEPS = (12, 18, 24)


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
        if name == "model_fwd":
            self._forward_end = end
        elif name == "crit_fwd" and self._forward_end is not None:
            self._passes += 1
            # A GPU with enough work is still in the model when the host has launched the criterion.
            if not isinstance(self._forward_end, float):
                self._starved_passes += self._forward_end.query()
            self._forward_end = None
        if ranges:
            ranges.close()


class ModelFlops:
    """Estimates a batch's FLOPs in products and convolutions, without padding or recomputation.

    An utterance's count is a quadratic in its length, fitted to three short passes. Parts that
    start to learn later get a count of their own.
    """

    def __init__(self, task: Task, stage: Stage, rules: dict[str, Rule]) -> None:
        self.peak = peak_flops(task.device, task.dtype)
        step = task.frontend.step_frames(stage)
        lengths = [step * count for count in _STEPS]
        self._quadratics = {}
        for updates in sorted({0, *(rule.frozen_for for rule in rules.values())} - {math.inf}):
            apply_freezing(task, rules, int(updates))
            counts = [_count_flops(task, stage, length) for length in lengths]
            self._quadratics[updates] = np.polynomial.Polynomial.fit(lengths, counts, 2)

    def __call__(self, batch: Batch, updates: int) -> float:
        quadratic = self._quadratics[max(start for start in self._quadratics if start <= updates)]
        return batch.num_views * float(quadratic(batch.lengths.numpy()[: len(batch.ids)]).sum())


def peak_flops(where: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOPs per second of the fastest of a few large matrix products."""
    size = 4096 if where.type == "cuda" else 256
    matrix = torch.linspace(-1, 1, size * size, device=where).sin_().view(size, size).to(dtype)
    marks = [device.mark(where)]
    for _ in range(6):
        torch.mm(matrix, matrix.T)
        marks.append(device.mark(where))
    return 2e3 * size**3 / min(map(device.milliseconds, marks, marks[1:]))


def _convolution_backward(
    gradient: torch.Size, _: object, weight: torch.Size, *rest: Any, **_named: Any
) -> int:
    """Count a convolution's backward FLOPs. PyTorch's own formula ignores its groups."""
    return 2 * math.prod(gradient) * math.prod(weight[1:]) * sum(rest[-1][:2])


def _count_flops(task: Task, stage: Stage, frames: int) -> int:
    silence = np.zeros(task.frontend.row_shape(stage, frames), np.float32)
    batch = Batch([Example(inputs=silence, num_frames=frames)], task.frontend, stage)
    features = batch.features(task.frontend, task.device)
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    # The libraries' fused attention and recurrent kernels hide their products from the count.
    with sdpa_kernel(SDPBackend.MATH), contextlib.ExitStack() as restoring, counter:
        if any(isinstance(layer, torch.nn.RNNBase) for layer in task.modules()):
            libraries: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn]
            for library in libraries:
                restoring.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False
        with task.autocast():
            terms = task.encode(batch, features)
            total = torch.stack([emissions.sum() for _, emissions in terms.values()]).sum()
        if total.requires_grad:
            total.backward()
    task.zero_grad()
    return counter.get_total_flops()
