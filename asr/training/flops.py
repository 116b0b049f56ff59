"""The FLOPs of a model's matrix products and convolutions, and how many a device can do."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.features.frontend import Stage
from asr.distributed import device
from asr.system.system import System
from asr.training.parameters import Rule, apply_freezing

# The lengths that are counted, in steps of 8 frames. The usual strides divide them all.
_STEPS = (12, 18, 24)


def flops_of(operation: Any, arguments: Any, named: Any, result: Any) -> int:
    if operation is torch.ops.aten.convolution_backward.default:
        # PyTorch's own formula takes a grouped convolution's for that of a full one.
        gradient, weight, wanted = arguments[0], arguments[2], arguments[-1]
        return 2 * gradient.numel() * math.prod(weight.shape[1:]) * sum(wanted[:2])
    formula = flop_registry.get(operation.overloadpacket)
    return formula(*arguments, **named, out_val=result) if formula else 0


class ModelFlops:
    """What training on a batch needs, without its padding and without recomputation.

    An utterance's count is a quadratic in its length, which three short passes settle. Parts that
    start to learn later get a count of their own.
    """

    def __init__(self, system: System, stage: Stage, rules: dict[str, Rule]) -> None:
        step = system.frontend.step_frames(stage)
        lengths = [step * count for count in _STEPS]
        self._quadratics = {}
        for updates in sorted({0, *(rule.frozen_for for rule in rules.values())} - {math.inf}):
            apply_freezing(system, rules, int(updates))
            counts = [_count(system, stage, length) for length in lengths]
            self._quadratics[updates] = np.polynomial.Polynomial.fit(lengths, counts, 2)

    def __call__(self, batch: Batch, updates: int) -> float:
        quadratic = self._quadratics[max(start for start in self._quadratics if start <= updates)]
        return float(quadratic(batch.lengths.numpy()[: len(batch.ids)]).sum())


def peak_flops(where: torch.device, dtype: torch.dtype) -> float:
    """A second, in the fastest of a few large matrix products."""
    size = 4096 if where.type == "cuda" else 256
    matrix = torch.linspace(-1, 1, size * size, device=where).sin_().view(size, size).to(dtype)
    marks = [device.mark(where)]
    for _ in range(6):
        torch.mm(matrix, matrix.T)
        marks.append(device.mark(where))
    return 2e3 * size**3 / min(map(device.milliseconds, marks, marks[1:]))


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.total += flops_of(func, args, kwargs or {}, result)
        return result


def _count(system: System, stage: Stage, frames: int) -> int:
    silence = np.zeros(system.frontend.row_shape(stage, frames), np.float32)
    batch = Batch([Example(inputs=silence, num_frames=frames)], system.frontend, stage)
    features = batch.features(system.frontend, system.device)
    with _as_plain_products(system), _Counter() as counter:
        with system.autocast():
            terms = system.emit(batch, features)
            total = torch.stack([emissions.sum() for _, emissions in terms.values()]).sum()
        if total.requires_grad:
            total.backward()
    system.zero_grad()
    return counter.total


@contextlib.contextmanager
def _as_plain_products(system: System) -> Iterator[None]:
    """The libraries' attention and recurrent layers hide their products from the count."""
    is_recurrent = any(isinstance(each, torch.nn.RNNBase) for each in system.modules())
    libraries: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn] if is_recurrent else []
    with sdpa_kernel(SDPBackend.MATH), contextlib.ExitStack() as restoring:
        for library in libraries:
            restoring.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield
