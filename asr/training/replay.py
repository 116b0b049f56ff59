"""When a step is replayed from graphs, and when it runs eagerly."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from asr.config import Config
from asr.data.batching.batch import Batch
from asr.distributed import graphs
from asr.distributed.graphs import Pool, Recording
from asr.distributed.group import Group
from asr.distributed.memory import is_out_of_memory
from asr.models.recurrent import keep_weights_in_place
from asr.reporting.timing import GRAPHS
from asr.support.log import log
from asr.support.native import gpu
from asr.tasks.task import Output, Task
from asr.training.optim.optimizer import Optimizer
from asr.training.recorded_passes import NO_ROOM, BatchBuffer, RecordedPasses, Unreplayable
from asr.training.strategy import Strategy
from asr.training.timers import Timers

# A streaming model has a shape for each chunk size. Further shapes run eagerly.
_MAX_SHAPES = 512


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
    if blockers := [name for name, applies in obstacles.items() if applies]:
        log.info(f"Steps run without CUDA graphs, which do not work with {' or '.join(blockers)}.")
        return None
    keep_weights_in_place(task)
    return pool


class StepGraphs:
    """A rank's recorded passes, one for each shape of batch, and its recorded update.

    A shape's first batch runs eagerly. At its second, the passes are recorded and checked. None of
    that enters a collective, since ranks meet a shape at different steps.
    """

    def __init__(
        self, strategy: Strategy, optimizer: Optimizer, timers: Timers, pool: Pool
    ) -> None:
        self._strategy, self._optimizer, self._timers = strategy, optimizer, timers
        self._task = strategy.task
        self._pool: Pool | None = pool  # None once graphs have been given up.
        self._frozen_state: list[object] = []
        self._shapes: dict[Hashable, RecordedPasses] = {}
        self._update: tuple[Recording, Tensor] | None = None
        self._buffer, self._has_hooks = BatchBuffer(), False
        self._largest = 1, 0  # The most inputs of a recorded pass, and the bytes that it needed.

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
        """Replay both passes over a batch on the device. Return None if they must run eagerly."""
        if not self._pool or self._has_hooks:
            return None
        if not (passes := self._shapes.get(key := self._key(batch))):
            self._note_shape(key, batch, self._pool)
            return None
        if not passes.is_recorded and batch.ids:  # A dummy's gradient is zero, and proves nothing.
            self._attempt(functools.partial(passes.record, batch, self._pool))
            self._largest = max(self._largest, (batch.inputs.numel(), passes.needed_bytes))
        if not passes.is_recorded:
            return None
        self._timers.replayed_passes += 1
        return passes.replay(batch)

    def step_optimizer(self) -> Tensor:
        """Run `Optimizer.step`, from a graph as soon as any passes have been recorded."""
        if self._pool and not self._update and any(p.is_recorded for p in self._shapes.values()):
            self._attempt(functools.partial(self._record_update, self._pool))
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
            self._give_up(NO_ROOM)
        elif len(self._shapes) < _MAX_SHAPES:
            fixed = self._buffer.views_like(batch)
            self._shapes[key] = RecordedPasses(fixed, self._strategy, self._optimizer, self._timers)

    def _record_update(self, pool: Pool) -> None:
        recording = Recording(pool)
        with recording.capturing():
            skipped = self._optimizer.step(recording.outside)
        self._update = recording, skipped

    def _attempt(self, record: Callable[[], None]) -> None:
        try:
            return record()
        except Unreplayable as error:
            reason = str(error)
        except RuntimeError as error:
            failure = f"their capture failed: {str(error).strip().splitlines()[0]}"
            reason = NO_ROOM if is_out_of_memory(error) else failure
        self._give_up(reason)

    def _key(self, batch: Batch) -> Hashable:
        chunking = self._task.chunking
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in batch.tensors())
        return shapes, chunking and chunking.frames

    def _forget(self) -> None:
        self._shapes, self._update, self._buffer, self._largest = {}, None, BatchBuffer(), (1, 0)
        if self._pool:
            self._pool.clear()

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
