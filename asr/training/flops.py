"""Count the FLOPs of a model's matrix products and convolutions, and measure a device's peak."""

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
from asr.distributed import device
from asr.tasks.task import Task
from asr.training.parameters import Rule, apply_freezing

# The lengths that are counted, in steps of 8 frames. The usual strides divide them all.
_STEPS = (12, 18, 24)


class ModelFlops:
    """Estimates the FLOPs of training on a batch, without its padding and without recomputation.

    An utterance's count is a quadratic in its length, fitted to three short passes. Parts that
    start to learn later get a count of their own.
    """

    def __init__(self, task: Task, stage: Stage, rules: dict[str, Rule]) -> None:
        self.peak = _peak_flops(task.device, task.dtype)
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


def _peak_flops(where: torch.device, dtype: torch.dtype) -> float:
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
    with (
        _as_plain_products(task),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        with task.autocast():
            terms = task.encode(batch, features)
            total = torch.stack([emissions.sum() for _, emissions in terms.values()]).sum()
        if total.requires_grad:
            total.backward()
    task.zero_grad()
    return counter.get_total_flops()


@contextlib.contextmanager
def _as_plain_products(task: Task) -> Iterator[None]:
    """Turn off fused attention and recurrent kernels, which hide their products from the count."""
    is_recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in task.modules())
    libraries: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn] if is_recurrent else []
    with sdpa_kernel(SDPBackend.MATH), contextlib.ExitStack() as restoring:
        for library in libraries:
            restoring.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield
