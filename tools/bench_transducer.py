"""The part of bench_criteria.py that times a transducer's joiner and loss, beside torchaudio's."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from benchmarking import Figure, in_new_process, median_seconds
from torch import Tensor

from asr.criteria import rnnt_loss, tdt_loss
from asr.criteria.base import PackedTargets
from asr.criteria.kernels import rnnt_parts
from asr.distributed import memory

_CLASSES, _DURATIONS = 1024, 5
_SHAPES = {"cpu": (16, 160, 50, 512), "cuda": (128, 235, 70, 640)}  # Batch, frames, labels, width.
_SPREAD = 0.2  # Lengths differ from the mean by up to this share.
_FITTED_LOSS = 0.5  # In nats a label, which is about that of a trained model on new speech.


class Case:
    """A ragged batch, with the inputs of a joiner that starts at random."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device, (batch, frames, labels, width) = device, _SHAPES[device.type]
        scales = torch.linspace(1 - _SPREAD, 1 + _SPREAD, batch)
        self.lengths, counts = ((size * scales).round().long() for size in (frames, labels))
        self.targets = PackedTargets([torch.randint(_CLASSES - 1, (int(n),)) for n in counts])
        joiner = torch.nn.Linear(width, _CLASSES + _DURATIONS)
        sizes = int(self.lengths.max()), int(counts.max()) + 1
        inputs = [*(torch.randn(batch, size, width) for size in sizes), *joiner.parameters()]
        self.inputs = [tensor.detach().to(device).requires_grad_() for tensor in inputs]

    def rnnt_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        frames, predictions, weight, bias = self.inputs
        return frames, predictions, weight[:_CLASSES], bias[:_CLASSES]

    def ours(self) -> Tensor:
        return rnnt_loss(*self.rnnt_inputs(), self.targets, self.lengths)

    def ours_with_durations(self) -> Tensor:
        frames, predictions, weight, bias = self.inputs
        return tdt_loss(frames, predictions, weight, bias, self.targets, self.lengths)

    def theirs(self) -> Tensor:
        import torchaudio

        frames, predictions, weight, bias = self.rnnt_inputs()
        logits = F.linear((frames[:, :, None] + predictions[:, None]).relu(), weight, bias)
        counts = self.targets.padded, self.lengths, self.targets.counts
        integers = (tensor.int() for tensor in counts)
        return torchaudio.functional.rnnt_loss(logits, *integers, reduction="none")

    def both_passes(self, losses: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        with torch.autocast(self.device.type, torch.bfloat16, self.device.type == "cuda"):
            total = losses().sum()
        return total.detach(), *torch.autograd.grad(total, self.inputs)

    def fit(self) -> None:
        """Train all inputs on this batch, which stands in for an encoder and a predictor."""
        frames, predictions, *joiner = self.inputs
        groups = [{"params": [frames, predictions], "lr": 0.2}, {"params": joiner, "lr": 0.01}]
        optimizer = torch.optim.Adam(groups)
        while True:
            total, *gradients = self.both_passes(self.ours)
            if total < _FITTED_LOSS * sum(self.targets.sizes):
                return
            for tensor, gradient in zip(self.inputs, gradients):
                tensor.grad = gradient
            optimizer.step()

    def peak_bytes(self, losses: Callable[[], Tensor]) -> float:
        """Call it in a new process. What the first call loads, such as kernels, counts too."""
        before = memory.in_use(self.device)
        self.both_passes(losses)
        return memory.peak(self.device) - before


def measure(device: torch.device, rounds: int) -> Iterator[Figure]:
    case, on_cpu = Case(device), device.type == "cpu"
    contenders = {"RNN-T": case.ours, "TDT": case.ours_with_durations}
    # At the GPU's shape, the logits of all cells would have over three billion elements.
    if on_cpu and importlib.util.find_spec("torchaudio"):
        contenders["torchaudio"] = case.theirs
    for state, speed in ("random", 1.7), ("fitted", 3.0):
        if state == "fitted":
            case.fit()
            del contenders["TDT"]  # Its durations have learned nothing.
        passes = {name: partial(case.both_passes, losses) for name, losses in contenders.items()}
        seconds = median_seconds(passes, device, rounds)
        where = f"at {_SHAPES[device.type]}, {state}"
        for name in contenders:
            most = None if on_cpu or name != "RNN-T" else 30
            yield Figure(f"{name}'s milliseconds {where}", 1e3 * seconds[name], "both passes", most)
        if "torchaudio" in contenders:
            ratio = seconds["torchaudio"] / seconds["RNN-T"]
            yield Figure(f"torchaudio / RNN-T {where}", ratio, "", None, speed)
            ours, theirs = (in_new_process(case.peak_bytes, f) for f in (case.ours, case.theirs))
            detail = f"{ours / 1e6:,.0f} MB / {theirs / 1e6:,.0f} MB"
            yield Figure(f"RNN-T's memory / torchaudio's {where}", ours / theirs, detail, 0.2)
        _, *skipping = case.both_passes(case.ours)
        with mock.patch.object(rnnt_parts, "NEGLIGIBLE_SHARE", 0.0):
            _, *whole = case.both_passes(case.ours)
        change = max(float((a - b).norm() / b.norm()) for a, b in zip(skipping, whole))
        most_change = 1e-4 if on_cpu else None  # In half precision, rounding changes more.
        yield Figure(
            f"change of a gradient by skipping, {state}", change, "of its norm", most_change
        )
