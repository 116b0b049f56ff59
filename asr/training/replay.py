"""Record a step's passes and its update as CUDA graphs, and replay them wherever that is safe.

The graphs are cut at each of the timers' phases, and in the backward pass wherever a bucket's worth
of gradients is complete. There DDP starts to exchange those, while the next graph runs.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from asr.config import Config
from asr.data.batching.batch import Batch
from asr.distributed import graphs
from asr.distributed.graphs import Outside, Pool, Recording
from asr.distributed.group import Group
from asr.distributed.memory import is_out_of_memory
from asr.models.recurrent import keep_weights_in_place
from asr.reporting.timing import GRAPHS
from asr.support.log import log
from asr.support.native import gpu
from asr.tasks.task import Output, Phase, Task
from asr.training.optim.optimizer import Optimizer
from asr.training.strategy import Strategy
from asr.training.timers import Timers

_MAX_SHAPES = 512  # A streaming model has a shape for each chunk size. Further shapes run eagerly.
_BUCKET_BYTES = 25 * 2**20  # DDP's default.
_ALIGNMENT = 256
# Attention's backward pass adds in another order each time, and half precision spreads that.
_TOLERANCE = 0.05
_NEGLIGIBLE = 0.01  # A share of the largest gradient's norm. Some gradients are only rounding.
_NO_ROOM = (
    "their memory does not fit beside that of an eager pass. Set optim.max_seconds_per_rank to "
    "auto, or lower it."
)


def pool_for_training(config: Config, task: Task, group: Group) -> Pool | None:
    """Return the pool for this rank's graphs, or None if its steps run eagerly."""
    if not (pool := graphs.pool_for(group.device) if config.optim.cuda_graphs else None):
        return None
    obstacles = {
        "this model or criterion": not task.is_replayable,
        "fsdp": config.distributed.strategy == "fsdp" and group.is_connected,
        "distributed.activation_checkpointing": config.distributed.activation_checkpointing,
        "optim.compile": config.optim.compile,
        "debug.detect_anomaly": config.debug.detect_anomaly,
    }
    if names := [name for name, applies in obstacles.items() if applies]:
        log.info(f"Steps run without CUDA graphs, which do not work with {' or '.join(names)}.")
        return None
    keep_weights_in_place(task)
    return pool


class StepGraphs:
    """A rank's recorded passes, one for each shape of batch, and its recorded update.

    A shape's first batch runs eagerly, and the graphs keep what the host knew of it. At the second,
    the passes are recorded and checked, which exposes a graph that froze any of that. None of this
    enters a collective, since ranks meet a shape at different steps.
    """

    def __init__(
        self, strategy: Strategy, optimizer: Optimizer, timers: Timers, pool: Pool
    ) -> None:
        self._strategy, self._optimizer, self._timers = strategy, optimizer, timers
        self._task, self._passes = strategy.task, _Passes(strategy, optimizer, timers)
        self._pool: Pool | None = pool  # None once graphs have been given up.
        self._frozen_state: list[object] = []
        self._has_hooks = False
        self._forget()

    def _forget(self) -> None:
        self._inputs: dict[Hashable, Batch] = {}  # Each shape's views of the buffer.
        self._recorded: dict[Hashable, tuple[Recording, Output]] = {}
        self._update: tuple[Recording, Tensor] | None = None
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._largest = 1, 0  # The most inputs of a recorded pass, and the bytes that it needed.
        if self._pool:
            self._pool.clear()

    def forget_if_stale(self) -> None:
        """Drop the graphs if anything that they froze has changed. Call it before each update."""
        if self._pool and (state := _frozen_state(self._task)) != self._frozen_state:
            self._frozen_state = state
            self._has_hooks = any(map(_num_hooks, self._task.modules()))
            self._forget()
            for weight in self._task.parameters():
                if not weight.requires_grad:  # Its kept zeros would still bring it weight decay.
                    weight.grad = None

    def replay_passes(self, batch: Batch) -> Output | None:
        """Replay both passes over a batch on the device. Return None if they must run eagerly.

        The next replay of any graph overwrites the output.
        """
        if not self._pool or self._has_hooks:
            return None
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in batch.tensors())
        key = shapes, self._task.chunking and self._task.chunking.frames
        if key not in self._inputs:
            self._note_shape(key, batch, self._pool)
            return None
        if key not in self._recorded and batch.ids:  # A dummy's zero gradient proves nothing.
            with self._giving_up_on_failure():
                self._record_passes(key, batch, self._pool)
        if key not in self._recorded:
            return None
        recording, output = self._recorded[key]
        self._timers.replayed_passes += 1
        with self._timers.phase("features"):  # The recording switches to the other phases.
            self._load_inputs(key, batch)
            self._strategy.expect_gradients()
            recording.replay()
        return output

    def step_optimizer(self) -> Tensor:
        """Run `Optimizer.step`, from a graph as soon as any passes have been recorded."""
        if self._pool and self._recorded and not self._update:
            with self._giving_up_on_failure():
                with (recording := Recording(self._pool)).capturing():
                    skipped = self._optimizer.step(recording.outside)
                self._update = recording, skipped
        if not self._update:
            return self._optimizer.step()
        recording, skipped = self._update
        recording.replay()
        return skipped

    def _note_shape(self, key: Hashable, batch: Batch, pool: Pool) -> None:
        """Prepare for a shape's second batch, and see that its first has room beside the pool."""
        size, needed_bytes = self._largest
        growth = batch.inputs.numel() / size
        if growth > 1 and not pool.has_room(growth * needed_bytes):
            self._give_up(_NO_ROOM)
        elif len(self._inputs) < _MAX_SHAPES:
            self._inputs[key] = self._views_like(batch)

    def _views_like(self, batch: Batch) -> Batch:
        """Return a batch of the same shapes in the buffer from which all graphs read."""
        sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in batch.tensors()]
        if sum(sizes) > len(self._buffer):  # Earlier views keep the memory that they have.
            self._buffer = batch.inputs.new_empty(2 * sum(sizes), dtype=torch.uint8)
        starts = itertools.accumulate(sizes, initial=0)
        views = batch.map(
            lambda like: (
                self._buffer[next(starts) :][: like.nbytes].view(like.dtype).view(like.shape)
            )
        )
        views.packed.targets.classes = None  # So the labels' range is checked on the device.
        return views

    def _load_inputs(self, key: Hashable, batch: Batch) -> None:
        for view, tensor in zip(self._inputs[key].tensors(), batch.tensors(), strict=True):
            view.copy_(tensor)

    def _record_passes(self, key: Hashable, batch: Batch, pool: Pool) -> None:
        """Capture the passes, and compare their replay on this batch with an eager pass.

        This leaves no trace in the gradients. If the eager pass is not finite, nothing is recorded.
        """
        with self._passes.trial(batch) as results_of, pool.measuring() as measure:
            losses, needed_bytes = self._passes.run(batch).losses, measure()
            expected = results_of(losses)
        self._largest = max(self._largest, (batch.inputs.numel(), needed_bytes))
        if not all(map(math.isfinite, _norms(list(expected.values())))):
            return
        if not pool.reserve(needed_bytes):
            return self._give_up(_NO_ROOM)
        self._load_inputs(key, batch)
        with (recording := Recording(pool)).capturing():
            output = self._passes.run(self._inputs[key], recording.outside)
        with self._passes.trial(batch) as results_of:
            recording.replay(with_actions=False)
            replayed = results_of(output.losses)
        if difference := _first_difference(replayed, expected):
            return self._give_up(
                f"the replay for inputs of shape {list(batch.inputs.shape)} differs from an eager "
                f"pass in {difference}."
            )
        self._recorded[key] = recording, output

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            failure = f"their capture failed: {str(error).strip().splitlines()[0]}"
            self._give_up(_NO_ROOM if is_out_of_memory(error) else failure)

    def _give_up(self, reason: str) -> None:
        self._forget()
        self._pool = None
        gpu.fallbacks[GRAPHS] = reason
        log.warning(f"Steps now run without CUDA graphs, as {reason}")


def _frozen_state(task: Task) -> list[object]:
    """List what a graph takes as constant, but DDP, unfreezing or a callback may change."""
    state: list[object] = []
    for module in task.modules():
        state += [
            value for value in vars(module).values() if type(value) in (bool, int, float, str)
        ]
        state.append(_num_hooks(module))
    for weight in task.parameters():
        state += weight.data_ptr(), weight.requires_grad
        state.append(None if weight.grad is None else weight.grad.data_ptr())
    return state + [buffer.data_ptr() for buffer in task.buffers()]


def _num_hooks(module: nn.Module) -> int:
    """Count the hooks on a module and its parameters. A replay would call none of them."""
    hooks: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    hooks += module._backward_pre_hooks, module._backward_hooks
    hooks += [
        weight._backward_hooks for weight in module._parameters.values() if weight is not None
    ]
    return sum(len(kind or ()) for kind in hooks)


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


class _Passes(nn.Module):
    """Runs both passes. As a module, it keeps `functional_call`'s aliases for the backward one."""

    def __init__(self, strategy: Strategy, optimizer: Optimizer, timers: Timers) -> None:
        super().__init__()
        self.task = strategy.task
        self._strategy, self._optimizer, self._timers = strategy, optimizer, timers

    def forward(self, batch: Batch, phase: Phase) -> Output:
        output = self.task(batch, phase)
        with phase("bwd"):
            self._optimizer.backward(output.losses, batch.packed.fits)
        return output

    def run(self, batch: Batch, outside: Outside = lambda _: None) -> Output:
        """Add the batch's gradients to the parameters', without DDP's knowledge.

        The passes run on aliases of the parameters. DDP has no hooks on those, and they belong to
        the stream that captures, where the parameters belong to the default stream.
        """
        gradients = _GradientSink(self._strategy, outside)
        aliases = {
            name: gradients.alias_of(weight)
            for name, weight in self.named_parameters()
            if weight.requires_grad and weight.grad is not None
        }

        def phase(name: str) -> contextlib.AbstractContextManager[None]:
            if name != "features":
                outside(functools.partial(self._timers.switch, name))
            return contextlib.nullcontext()

        # Only the thread that captures can cut the graphs, and cuDNN keeps its plans by thread.
        with torch.autograd.set_multithreading_enabled(False):
            output = torch.func.functional_call(self, aliases, (batch, phase))
        gradients.flush(before=lambda: start_waiting(self._strategy.group, self._timers))
        return output._replace(losses=output.losses.detach())

    @contextlib.contextmanager
    def trial(self, batch: Batch) -> Iterator[Callable[[Tensor], dict[str, Tensor]]]:
        """Start from zero gradients, and afterwards put back all that this block's passes change.

        Yield a function that takes their losses, and returns copies of those and of the gradients.
        """
        named, device = self.task.named_parameters(), self.task.device
        gradients = {name: weight.grad for name, weight in named if weight.grad is not None}
        state = [*gradients.values(), *self.task.buffers()]
        before = [tensor.clone() for tensor in state]

        def results_of(losses: Tensor) -> dict[str, Tensor]:
            copies = {f"the gradient of {name}": grad.clone() for name, grad in gradients.items()}
            return {"the losses": torch.where(batch.packed.fits, losses, 0), **copies}

        try:
            torch._foreach_zero_(list(gradients.values()))
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield results_of
        finally:
            for tensor, earlier in zip(state, before):
                tensor.copy_(earlier)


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
