"""Record the forward and backward pass for one shape of batch as CUDA graphs.

The graphs are cut at each of the timers' phases, and in the backward pass wherever a bucket's worth
of gradients is complete. There DDP starts to exchange those, while the next graph runs.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asr.data.batching.batch import Batch
from asr.distributed.graphs import Outside, Pool, Recording
from asr.distributed.group import Group
from asr.tasks.task import Output, Phase, Task
from asr.training.optim.optimizer import Optimizer
from asr.training.strategy import Strategy
from asr.training.timers import Timers

_BUCKET_BYTES = 25 * 2**20  # DDP's default.
_ALIGNMENT = 256
# Attention's backward pass adds in another order each time, and half precision spreads that.
_TOLERANCE = 0.05
_NEGLIGIBLE = 0.01  # A share of the largest gradient's norm. Some gradients are only rounding.

NO_ROOM = (
    "their memory does not fit beside that of an eager pass. Set optim.max_seconds_per_rank to "
    "auto, or lower it."
)


class Unreplayable(Exception):
    """Graphs cannot stand in for the eager step, for the reason in the message."""


class BatchBuffer:
    """The memory from which all graphs read their batch."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def views_like(self, batch: Batch) -> Batch:
        """A batch of the same shapes in this memory."""
        sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in batch.tensors()]
        if sum(sizes) > len(self._bytes):  # Earlier views keep the memory that they have.
            self._bytes = batch.inputs.new_empty(2 * sum(sizes), dtype=torch.uint8)
        starts = itertools.accumulate(sizes, initial=0)
        fixed = batch.map(
            lambda like: (
                self._bytes[next(starts) :][: like.nbytes].view(like.dtype).view(like.shape)
            )
        )
        fixed.packed.targets.classes = None  # So the labels' range is checked on the device.
        return fixed


class RecordedPasses:
    """`fixed` keeps what the host knew of the shape's first batch.

    The check runs on a later batch, and so finds a graph that froze any of that.
    """

    def __init__(
        self, fixed: Batch, strategy: Strategy, optimizer: Optimizer, timers: Timers
    ) -> None:
        self._fixed, self._strategy, self._timers = fixed, strategy, timers
        self._task, self._passes = strategy.task, _BothPasses(strategy.task, optimizer)
        self._recorded: tuple[Recording, Output] | None = None
        self.needed_bytes = 0

    @property
    def is_recorded(self) -> bool:
        return self._recorded is not None

    def record(self, batch: Batch, pool: Pool) -> None:
        """Capture the passes, and hold their replay on this batch to an eager pass.

        This leaves no trace in the gradients. If the eager pass is not finite, nothing is recorded.
        """

        def eager() -> Output:
            with pool.measuring() as needed:
                output = self._run(batch)
                self.needed_bytes = needed()
            return output

        expected = self._trial(batch, eager)
        if not all(map(math.isfinite, _norms(list(expected.values())))):
            return
        if not pool.reserve(self.needed_bytes):
            raise Unreplayable(NO_ROOM)
        self._load(batch)
        recording = Recording(pool)
        with recording.capturing():
            output = self._run(self._fixed, recording.outside)

        def replay() -> Output:
            recording.replay(with_actions=False)
            return output

        if difference := _first_difference(self._trial(batch, replay), expected):
            raise Unreplayable(
                f"the replay for inputs of shape {list(batch.inputs.shape)} differs from an eager "
                f"pass in {difference}."
            )
        self._recorded = recording, output

    def replay(self, batch: Batch) -> Output:
        """The next replay of any graph overwrites the output."""
        assert self._recorded
        recording, output = self._recorded
        with self._timers.phase("features"):  # The recording switches to the other phases.
            self._load(batch)
            self._strategy.expect_gradients()
            recording.replay()
        return output

    def _load(self, batch: Batch) -> None:
        for fixed, tensor in zip(self._fixed.tensors(), batch.tensors(), strict=True):
            fixed.copy_(tensor)

    def _run(self, batch: Batch, outside: Outside = lambda _: None) -> Output:
        """Add the batch's gradients to the parameters', without DDP's knowledge.

        The passes run on aliases of the parameters. DDP has no hooks on those, and they belong to
        the stream that captures, where the parameters belong to the default stream.
        """
        strategy, timers = self._strategy, self._timers
        gradients = _GradientSink(strategy, outside)
        aliases = {
            f"task.{name}": gradients.alias_of(weight)
            for name, weight in self._task.named_parameters()
            if weight.requires_grad and weight.grad is not None
        }

        def phase(name: str) -> contextlib.AbstractContextManager[None]:
            if name != "features":
                outside(functools.partial(timers.switch, name))
            return contextlib.nullcontext()

        # Only the thread that captures can cut the graphs, and cuDNN keeps its plans by thread.
        with torch.autograd.set_multithreading_enabled(False):
            output = torch.func.functional_call(self._passes, aliases, (batch, phase))
        gradients.flush(before=lambda: start_waiting(strategy.group, timers))
        return output._replace(losses=output.losses.detach())

    def _trial(self, batch: Batch, passes: Callable[[], Output]) -> dict[str, Tensor]:
        """The losses and gradients of these passes alone. All that they change is put back."""
        named = self._task.named_parameters()
        gradients = {name: weight.grad for name, weight in named if weight.grad is not None}
        state = [*gradients.values(), *self._task.buffers()]
        before, device = [tensor.clone() for tensor in state], self._task.device
        try:
            torch._foreach_zero_(list(gradients.values()))
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                losses = torch.where(batch.packed.fits, passes().losses, 0)
            results = {
                f"the gradient of {name}": gradient.clone() for name, gradient in gradients.items()
            }
            return {"the losses": losses, **results}
        finally:
            for tensor, earlier in zip(state, before):
                tensor.copy_(earlier)


def _first_difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """Name the first result that differs by more than rounding. This overwrites `actual`."""
    differences, references = list(actual.values()), list(expected.values())
    torch._foreach_sub_(differences, references)
    loss_norm, *gradient_norms = _norms(references)
    floor = _NEGLIGIBLE * max(gradient_norms)
    norms = [loss_norm, *(max(norm, floor) for norm in gradient_norms)]
    for name, error, norm in zip(expected, _norms(differences), norms):
        if not error <= _TOLERANCE * norm:
            return f"{name}, by {error:.3g} of {norm:.3g}"
    return None


def _norms(tensors: list[Tensor]) -> list[float]:
    return torch.stack(torch._foreach_norm(tensors)).tolist()


def start_waiting(group: Group, timers: Timers) -> None:
    """Tell the timers and the watchdog that this rank has launched its whole backward pass."""
    timers.switch("wait")
    group.arrive()


class _BothPasses(nn.Module):
    """A module, so that `functional_call` keeps its aliases in place for the backward pass too."""

    def __init__(self, task: Task, optimizer: Optimizer) -> None:
        super().__init__()
        self.task, self._optimizer = task, optimizer

    def forward(self, batch: Batch, phase: Phase) -> Output:
        output = self.task(batch, phase)
        with phase("bwd"):
            self._optimizer.backward(output.losses, batch.packed.fits)
        return output


class _GradientSink:
    """Adds the aliases' gradients to the parameters', and tells DDP of each full bucket."""

    def __init__(self, strategy: Strategy, outside: Outside) -> None:
        self._strategy, self._outside = strategy, outside
        self._weights: list[Any] = []
        self._gradients: list[Any] = []
        self._num_bytes = 0

    def alias_of(self, weight: Tensor) -> Tensor:
        alias = nn.Parameter(weight.detach())
        alias.register_post_accumulate_grad_hook(functools.partial(self._take, weight))
        return alias

    def flush(self, before: Callable[[], None] = lambda: None) -> None:
        strategy, weights = self._strategy, self._weights
        torch._foreach_add_([weight.grad for weight in weights], self._gradients)
        self._weights, self._gradients, self._num_bytes = [], [], 0

        def announce() -> None:
            before()
            strategy.announce_gradients(weights)

        if strategy.group.is_connected:
            self._outside(announce)

    def _take(self, weight: Tensor, alias: Tensor) -> None:
        if self._num_bytes >= _BUCKET_BYTES:  # Only now, so that the last flush is never empty.
            self.flush()
        self._weights.append(weight)
        self._gradients.append(alias.grad)
        self._num_bytes += weight.nbytes
        alias.grad = None
