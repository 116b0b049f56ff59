"""Make one update, without ever reading from the device."""

import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from asr.data.batching.batch import Batch
from asr.data.batching.loader import Fault
from asr.distributed.device import Uploader
from asr.distributed.graphs import Pool
from asr.distributed.group import DataFault
from asr.distributed.memory import explaining_memory
from asr.evaluation.meters import Meter, copy_for_meter
from asr.tasks.task import Output
from asr.training.optim.optimizer import Optimizer
from asr.training.replay import StepGraphs, start_waiting
from asr.training.strategy import Strategy
from asr.training.timers import Timers


class Step:
    def __init__(
        self,
        strategy: Strategy,
        optimizer: Optimizer,
        meter: Meter,
        timers: Timers,
        seed: int,
        pool: Pool | None,
    ) -> None:
        self.strategy, self.optimizer, self.meter, self.timers = strategy, optimizer, meter, timers
        self.group, self.seed = strategy.group, seed
        self.upload = Uploader(self.group.device)
        self.graphs = StepGraphs(strategy, optimizer, timers, pool) if pool else None

    def __call__(
        self,
        batches: Sequence[Batch],
        update: int,
        votes: Sequence[int],
        fault: Fault | None = None,
    ) -> list[int]:
        """Train on this rank's micro-batches, and return the sums of all ranks' `votes`.

        The gradient is that of the summed losses over the summed weights, on all ranks. That
        divisor arrives while the passes run, and is applied afterwards. If any rank has a `fault`,
        all of them drop the update, which then leaves no trace.
        """
        timers, graphs = self.timers, self.graphs
        with timers.phase("crit_fwd"):
            self._seed_dropout(update)
            count = sum(sum(batch.packed.weights) for batch in batches)
            sums = self.group.start_sum([count, fault is not None, *votes])
            if graphs:
                graphs.forget_if_stale()

        results = []
        for number, batch in enumerate(batches):
            self.group.arrive()
            with self.strategy.syncing(number == len(batches) - 1), explaining_memory(batch):
                with timers.phase("features"):
                    on_device = self.upload(batch)
                replayed = graphs.replay_passes(on_device) if graphs else None
                output = replayed or self._eager_passes(on_device)
            with timers.phase("metrics"):
                results.append(copy_for_meter(output))

        with timers.phase("wait"):
            count, num_faults, *votes = sums()
        if num_faults:
            self.strategy.zero_grad()
            raise DataFault(self.group, fault)
        with timers.phase("optim"):
            if count:  # The ranks' gradients were averaged, where their sum is wanted.
                self.optimizer.prepare(count / self.group.size, update)
                skipped = graphs.step_optimizer() if graphs else self.optimizer.step()
            else:
                self.strategy.zero_grad()
                skipped = torch.zeros(())
        with timers.phase("metrics"):
            for batch, result in zip(batches, results):
                self.meter.add(batch, result)
            self.meter.end_update(update, skipped)
        return votes

    def warm_up(self, batch: Batch) -> None:
        """Compile the kernels, and let DDP settle its buckets, without an update.

        DDP reorders its buckets after its first backward pass, which changes how sums round. Done
        here, the first step after a restore rounds as it would have in an unbroken run.
        """
        with self.strategy.syncing(True):
            losses = self.strategy.module(batch).losses
            losses.backward(torch.zeros_like(losses))
        self.strategy.zero_grad()

    def _eager_passes(self, batch: Batch) -> Output:
        output = self.strategy.module(batch, self.timers.phase)
        with self.timers.phase("bwd"):
            losses = output.losses
            if self.group.is_connected:
                losses = losses.clone()  # Its hook then runs before any of the strategy's.
                losses.register_hook(self._time_the_wait)
            self.optimizer.backward(losses, batch.packed.fits)
        return output

    def _time_the_wait(self, _gradient: Tensor) -> None:
        # The engine runs its callbacks in order once the last gradient is computed, and this one
        # is queued before the one in which DDP or FSDP waits for the other ranks.
        backward_launched = functools.partial(start_waiting, self.group, self.timers)
        torch.autograd.Variable._execution_engine.queue_callback(backward_launched)

    def _seed_dropout(self, update: int) -> None:
        """Seed dropout from the update's number, so that it has no state for a checkpoint to keep.

        The generators serve pretrained encoders and users' models, and so differ between ranks.
        """
        self.strategy.task.seed_update(zlib.crc32(f"{self.seed}/{update}".encode()))
        seed = zlib.crc32(f"{self.seed}/{update}/{self.group.rank}".encode())
        torch.default_generator.manual_seed(seed)
        if self.group.device.type == "cuda":
            torch.cuda.manual_seed(seed)
