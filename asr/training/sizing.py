"""Find by trial the largest micro-batch that fits, for `optim.max_seconds_per_rank: "auto"`."""

import math
from collections.abc import Callable

import numpy as np
import torch

from asr.config import Config
from asr.data.batching.updates import Updates
from asr.distributed import graphs, memory
from asr.distributed.group import Group
from asr.support.errors import InputError
from asr.support.log import log
from asr.tasks.task import Task

_CLOSE_ENOUGH = 1.03
_SAMPLED = 32
_ROUNDING = 1.25  # About the most that rounding its shape adds to a batch.


def with_fitting_limit(
    config: Config, task: Task, updates: Updates, group: Group, with_graphs: bool
) -> Config:
    """Return the config with a number for "auto", the same on all ranks. `updates` is one epoch.

    The task is not yet distributed, since a rank that ran out of memory would leave the others in a
    collective. What the optimiser and the strategy will take is reserved instead.
    """
    trials = _Trials(task, updates)
    room = memory.room(group.device, group.ranks_on_device())
    room -= _reserved_bytes(config, task, group.size)
    if with_graphs:  # Their pool stays beside the eager passes, and their check copies gradients.
        room = room / graphs.MEMORY_FACTOR - 2 * _trainable_bytes(task)
    limit = min(group.all_gather(largest_fit(trials.run, trials.longest, trials.ceiling, room)))
    memory.start_measuring(group.device)
    if not limit:
        raise InputError(
            f"One utterance of {trials.longest:.1f} s does not fit the memory of {group.device}. "
            "Lower data.max_duration, or set distributed.activation_checkpointing."
        )
    outcome = "each rank's whole share" if limit >= trials.ceiling else "the most that fits"
    log.info(f"optim.max_seconds_per_rank is {limit:.0f} s, {outcome}.")
    optim = config.optim.model_copy(update={"max_seconds_per_rank": limit})
    return config.model_copy(update={"optim": optim})


def largest_fit(
    trial: Callable[[float], float], smallest: float, ceiling: float, room: float
) -> float:
    """Return the most seconds whose trial needs at most `room` bytes, or 0 if no trial can run.

    A trial gives infinity if it ran out of memory. On a CPU that may instead kill the process, so
    a trial is never larger than the previous one predicts to fit.
    """
    fits, fails, seconds = 0.0, math.inf, smallest
    while True:
        needed = trial(seconds)
        if needed <= room:
            fits = seconds
        elif not fits:  # There is no smaller batch to turn to, so it need only have run.
            return smallest if needed < math.inf else 0.0
        else:
            fails = seconds
        predicted = seconds * room / max(needed, 1) if needed < math.inf else math.inf
        seconds = min(predicted, 2 * fits, (fits + fails) / 2, ceiling)
        if seconds <= fits or (seconds < _CLOSE_ENOUGH * fits and seconds < ceiling):
            return fits


class _Trials:
    """Measures the worst batches of a size: the longest utterances, and the most utterances."""

    def __init__(self, task: Task, updates: Updates) -> None:
        self.task, self.updates = task, updates
        self.device, self._baseline = task.device, memory.in_use(task.device)
        self._order = updates.seconds.argsort(kind="stable")
        # The labels are taken to come as densely as in the longest utterances.
        longest = self._order[-_SAMPLED:].tolist()
        density = max(map(updates.count_labels, longest)) / updates.seconds.max()

        def cost(seconds: np.ndarray) -> np.ndarray:
            return task.cost(seconds, density * seconds)

        self._seconds = cost(np.maximum(updates.seconds[self._order], 0.01))
        self._most_rows, most_seconds = updates.largest_share(cost)
        self.longest = float(self._seconds[-1])
        self.ceiling = _ROUNDING * max(most_seconds, self.longest)

    def run(self, seconds: float) -> float:
        """Return the bytes that a pass over this much padded audio needs."""
        last = len(self._order) - 1
        shortest = min(int(self._seconds.searchsorted(seconds / self._most_rows)), last)
        return max(self._measure(index, seconds) for index in {shortest, last})

    def _measure(self, index: int, seconds: float) -> float:
        """Run copies of the `index`th shortest utterance, or of the next shorter readable one."""
        for position in self._order[index::-1]:
            if not (example := self.updates.examples_at(int(position))[0]).error:
                break
        rows = [example] * math.ceil(seconds / self._seconds[index] - 1e-6)
        memory.start_measuring(self.device)
        try:
            losses = self.task(self.task.batch_of(rows, self.updates.examples.stage)).losses
            if losses.requires_grad:
                losses.backward(torch.ones_like(losses))
            return memory.peak(self.device) - self._baseline
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
            return math.inf
        finally:
            self.task.zero_grad()


def _reserved_bytes(config: Config, task: Task, num_ranks: int) -> float:
    """Estimate the optimiser's state, the average, DDP's buckets and accumulated gradients."""
    optim, strategy = config.optim, config.distributed.strategy
    slots = 2 if optim.optimizer != "sgd" else 1 if optim.momentum else 0
    copies = slots / (1 if strategy == "ddp" else num_ranks) + (3 if optim.ema_decay else 2)
    if optim.optimizer == "muon":  # The updates, as they are sent and as they arrive.
        copies += 2 if strategy != "fsdp" else 2 / num_ranks
    return copies * _trainable_bytes(task)


def _trainable_bytes(task: Task) -> int:
    return sum(weight.nbytes for weight in task.parameters() if weight.requires_grad)
