"""One update. Nothing in here reads from the device."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from asr.data.batching.batch import Batch
from asr.distributed.memory import explaining_memory
from asr.evaluation.meters import Meter, copy_for_meter
from asr.system.feeding import DataFault, Fault
from asr.training.optim.optimizer import Optimizer
from asr.training.strategy import Strategy
from asr.training.timers import Timers


class Step:
    def __init__(
        self, strategy: Strategy, optimizer: Optimizer, meter: Meter, timers: Timers, seed: int
    ) -> None:
        self.strategy, self.optimizer, self.meter, self.timers = strategy, optimizer, meter, timers
        self.group, self.seed = strategy.group, seed

    def __call__(
        self,
        batches: Sequence[Batch],
        update: int,
        votes: Sequence[int],
        fault: Fault | None = None,
    ) -> list[int]:
        """Train on this rank's micro-batches, and return the sums of all ranks' `votes`.

        The gradient is that of the mean loss over the utterances that count, on all ranks. Their
        number arrives while the passes run, and divides the gradient afterwards. If any rank has
        a `fault`, all of them drop the update, which then leaves no trace.
        """
        timers = self.timers
        with timers.phase("crit_fwd"):
            self._seed_dropout(update)
            count = sum(sum(batch.packed.fits.tolist()) for batch in batches)
            sums = self.group.start_sum([count, fault is not None, *votes])

        results = []
        for number, batch in enumerate(batches):
            self.group.pulse.arrive()
            with self.strategy.syncing(number == len(batches) - 1), explaining_memory(batch):
                output = self.strategy.module(batch, timers.phase)
                with timers.phase("bwd"):
                    self._backward(output.losses, batch.packed.fits)
            with timers.phase("metrics"):
                results.append(copy_for_meter(output))

        with timers.phase("wait"):
            count, num_faults, *votes = sums()
        if num_faults:
            self.optimizer.zero_grad()
            raise DataFault(self.group, fault)
        with timers.phase("optim"):
            # The ranks' gradients were averaged, where their sum is wanted.
            divisor = count / self.group.size
            skipped = self.optimizer.step(divisor, update) if count else torch.zeros(())
            self.optimizer.zero_grad()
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
        self.optimizer.zero_grad()

    def _backward(self, losses: Tensor, fits: Tensor) -> None:
        counted = fits.to(losses.device, non_blocking=True)
        # A non-finite loss must spoil the gradient, which is what all ranks get to see.
        weights = torch.where(losses.isfinite(), self.optimizer.loss_scale, torch.nan)
        if self.group.is_connected:
            losses = losses.clone()  # Its hook then runs before any of the strategy's.
            losses.register_hook(self._time_the_wait)
        losses.backward(torch.where(counted, weights, 0))

    def _time_the_wait(self, _gradient: Tensor) -> None:
        # The engine runs its callbacks in order once the last gradient is computed, and this one
        # is queued before the one in which DDP or FSDP waits for the other ranks.
        def own_work_done() -> None:
            self.timers.switch("wait")
            self.group.pulse.arrive()

        torch.autograd.Variable._execution_engine.queue_callback(own_work_done)

    def _seed_dropout(self, update: int) -> None:
        """Seeded from the update, dropout has no state for a checkpoint to keep.

        The generators serve pretrained encoders and users' models, and so differ between ranks.
        """
        self.strategy.system.dropout_seed = zlib.crc32(f"{self.seed}/{update}".encode())
        seed = zlib.crc32(f"{self.seed}/{update}/{self.group.rank}".encode())
        torch.default_generator.manual_seed(seed)
        if self.group.device.type == "cuda":
            torch.cuda.manual_seed(seed)
