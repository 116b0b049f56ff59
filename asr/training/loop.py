"""Run the epochs. Logging, saving, early stopping and the final test are callbacks."""

import contextlib
import copy
import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from asr.config import Config
from asr.data.batching.loader import Feeder, Loader, update_refs
from asr.data.batching.plan import audio_cost
from asr.data.batching.worker import FORKS
from asr.data.dataset import Data
from asr.data.epochs import plan_updates, training_examples
from asr.distributed import device
from asr.distributed.graphs import Pool
from asr.distributed.group import DataFault, Stopped
from asr.evaluation.meters import Meter, Tally
from asr.reporting.timing import RankTime
from asr.runs.progress import Progress
from asr.support.errors import InputError, RunError, shortlist
from asr.support.log import log
from asr.training.best import Best
from asr.training.optim.optimizer import Optimizer, rate_factor
from asr.training.step import Step
from asr.training.strategy import Strategy
from asr.training.timers import ModelFlops, Timers

# Meters and timers are read, and summed over the ranks, at least this often.
_SYNC_STEPS = 100


@dataclass(frozen=True)
class Validation:
    scores: dict[str, dict[str, Any]]  # Each set's loss, rates, counts and the user's metrics.
    improved: bool  # Whether these are the best weights so far.
    tallies: dict[str, Tally]
    in_mid_epoch: bool  # True before the first update too. If False, `on_epoch_end` follows.
    weights: str = ""  # The weights' fingerprint, on rank 0.


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # Counted from 1.
    progress: Progress  # As it stood after the epoch's last update.
    validation: Validation | None
    timing: list[RankTime]


class Trainer:
    def __init__(
        self,
        config: Config,
        data: Data,
        strategy: Strategy,
        progress: Progress,
        callbacks: Sequence[Any],
        flops: ModelFlops | None,
        best: Best,
        pool: Pool | None,
    ) -> None:
        self.config, self.data, self.strategy, self.progress = config, data, strategy, progress
        self.group, self.callbacks = strategy.group, callbacks
        self.rank = self.group.rank
        self.system = strategy.task  # The task, under the name that callbacks know.
        self.optimizer = Optimizer(strategy, config.optim)
        self.meter = Meter(self.system, data.decode)
        self.timers = Timers(self.group.device, flops.peak if flops else 0.0)
        self.flops = flops
        self.step = Step(strategy, self.optimizer, self.meter, self.timers, config.seed, pool)
        self.best, self.scorer = best, best.scorer
        self.updates_per_epoch = 0
        # The loader reaches an epoch a little before the loop does.
        plan = functools.partial(
            plan_updates, data, config, rank=self.rank, num_ranks=self.group.size
        )
        self._plan = functools.lru_cache(2)(plan)
        # Clocks and callbacks differ, so a request takes effect once every rank has received it.
        self._wants_save = self._wants_finish = False
        self.save_agreed = self._finish_agreed = False

    def fit(self) -> None:
        with contextlib.ExitStack() as closing:
            for callback in self.callbacks:
                closing.callback(callback.close, self)
            try:
                self._notify_and_agree("on_start")
                if self.best.is_start:
                    self._notify_and_agree("on_validation", self._validate())
                with self._feed() as loader:
                    while not self._finished() or self.progress.position:
                        if not self._train_epoch(loader):
                            break
                        self._end_epoch()
                self._notify("on_finish")
            except (Stopped, DataFault):
                self._notify("on_stop")
                raise

    def warm_up(self) -> None:
        """Run a pass without an update, over a dummy batch at the stage of the training batches."""
        examples = training_examples(self.data, self.config)
        self.step.warm_up(self.system.batch_of([], examples.stage))

    def request_save(self) -> None:
        """Have all ranks save after the next step. Any one rank may ask."""
        self._wants_save = True

    def request_finish(self) -> None:
        """Have all ranks end the run as if its budget were spent. Any one rank may ask."""
        self._wants_finish = True

    @contextlib.contextmanager
    def _feed(self) -> Iterator[Feeder]:
        """Load all epochs as one stream, so that an epoch's first batches are ready in time."""
        task, group, config = self.system, self.group, self.config.data
        rounded = device.pads_to_few_shapes(group.device, task.dtype)
        # Criteria compute in float32, where a CPU gains nothing from few shapes.
        rounds_targets = device.pads_to_few_shapes(group.device, torch.float32)
        pack = functools.partial(task.pack, rounded=rounds_targets)
        epochs = (
            replace(self._plan(epoch), rounded=rounded, pack=pack, cost=task.cost)
            for epoch in itertools.count(self.progress.epoch)
        )
        first = next(epochs)
        refs = itertools.tee(update_refs(itertools.chain([first], epochs), self.progress.position))
        # A worker that is not forked cannot take the task along.
        worker_plan = first
        if not (task.packs_ahead and FORKS):
            worker_plan = replace(first, pack=None, cost=audio_cost)
        if (workers := config.num_workers) is None:
            workers = min(device.default_workers(group.device, group.cores), len(first))
        with (
            contextlib.closing(Loader(worker_plan, workers, group.device)) as loader,
            contextlib.closing(loader.load(refs[1])) as loaded,
        ):
            yield Feeder(refs[0], loaded, config.on_error)

    def _train_epoch(self, loader: Feeder) -> bool:
        """Train for the rest of the epoch. Return False if the run finishes first."""
        progress, timers = self.progress, self.timers
        timers.reset()
        with timers.phase("train_total"):
            self.updates_per_epoch = len(self._plan(progress.epoch))
            self._notify("on_epoch_start")
            while progress.position < self.updates_per_epoch:
                if progress.position and self._validation_is_due():
                    timers.switch("test_total")
                    self._notify_and_agree("on_validation", self._validate())
                    timers.switch("train_total")
                if self._finished():
                    return False
                self._update(loader)
            with timers.phase("metrics"):
                self.sync_meters()
        return True

    def _update(self, loader: Feeder) -> None:
        progress, timers, started = self.progress, self.timers, time.perf_counter()
        self.optimizer.set_rate(rate_factor(self.config.optim, progress, self.updates_per_epoch))
        self._notify("before_step")
        with timers.phase("ds_fetch"):
            self.group.heap.trim_if_grown()
            batches = next(loader)
        votes = [self._wants_save, self._wants_finish, self._diverged(), *self.group.stop.votes()]
        save, finish, diverged, *stop_votes = self.step(
            batches, progress.updates + 1, votes, loader.fault
        )
        self.save_agreed, self._finish_agreed, self._wants_save = bool(save), bool(finish), False

        if self.flops:
            timers.flops += sum(self.flops(batch, progress.updates) for batch in batches)
        progress.advance(time.perf_counter() - started, self.optimizer.rate)
        timers.audio_seconds += sum(batch.seconds for batch in batches)
        timers.padded_seconds += sum(batch.padded_seconds for batch in batches)
        if diverged or progress.updates % _SYNC_STEPS == 0:
            with timers.phase("metrics"):
                self.sync_meters()
        with timers.phase("callbacks"):
            self._notify("after_step")
            if any(rule.frozen_for == progress.updates for rule in self.strategy.rules.values()):
                log.info(f"After {progress.updates} updates, the encoder starts to learn.")
                self.strategy.unfreeze(progress.updates)
                self.warm_up()
        timers.steps += 1
        self.group.stop.raise_if_agreed(stop_votes)

    def _end_epoch(self) -> None:
        progress, validation = self.progress, None
        if not progress.train.utterances:
            raise InputError("No training audio could be read. Run asr.check to see why.")
        if progress.train.too_long == progress.train.utterances:
            names = shortlist(progress.too_long)
            advice = self.system.misfit_advice
            raise InputError(f"No training target fits its frames ({names}). {advice}")
        if self._validation_is_due(ending_epoch=progress.epoch + 1):
            with self.timers.phase("test_total"):
                validation = self._validate()
            self._notify("on_validation", validation)
        timing = self.group.all_gather(self.timers.summary())
        result = EpochResult(progress.epoch + 1, copy.copy(progress), validation, timing)
        progress.start_epoch(progress.epoch + 1)
        self._notify_and_agree("on_epoch_end", result)

    def _validate(self) -> Validation:
        with self.optimizer.averaged():
            weights = self.strategy.fingerprint()
            with self.strategy.unsharded():
                tallies, scores = self.scorer.validate(self.system)
        progress, conditions = self.progress, self.scorer.conditions(tallies)
        if not progress.updates:  # These are the best weights, and so need no second scoring.
            progress.best_monitored, progress.criteria = None, conditions
        self.best.rescore_under(conditions)
        improved = progress.note_validation(next(iter(scores.values())), self.config)
        in_mid_epoch = not progress.updates or progress.position < self.updates_per_epoch
        return Validation(scores, improved, tallies, in_mid_epoch, weights)

    def _validation_is_due(self, ending_epoch: int = 0) -> bool:
        schedule, updates = self.config.evaluation, self.progress.updates
        by_steps = schedule.every_steps and updates % schedule.every_steps == 0
        by_epochs = ending_epoch and (
            ending_epoch % (schedule.every_epochs or math.inf) == 0
            or ending_epoch == self.config.optim.epochs
        )
        is_new = self.progress.validated_at != updates
        return bool(by_epochs or (is_new and (by_steps or self._finished())))

    def _finished(self) -> bool:
        optim, progress = self.config.optim, self.progress
        return (
            self._finish_agreed
            or progress.epoch >= (optim.epochs or math.inf)
            or progress.updates >= (optim.max_steps or math.inf)
        )

    def sync_meters(self) -> None:
        """Add what all ranks have counted to the progress. This waits for the device."""
        self.timers.collect()
        tally, progress = sum(self.group.all_gather(self.meter.take()), Tally()), self.progress
        progress.train += tally.counts
        progress.recent += tally.counts
        progress.too_long += tally.too_long
        progress.skipped_updates += len(tally.skipped)
        self._notify("on_sync", tally)
        if self._diverged():
            raise RunError(
                f"{self.meter.most_skipped_in_a_row} updates in a row had a non-finite loss or "
                "gradient, and none of them was applied. Lower optim.learning_rate, set "
                "optim.max_grad_norm, use fp32 or bf16, or run asr.check on the data."
            )

    def _diverged(self) -> bool:
        return self.meter.most_skipped_in_a_row >= self.config.optim.max_skipped_in_a_row

    def _notify(self, event: str, *arguments: object) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *arguments)

    def _notify_and_agree(self, event: str, *arguments: object) -> None:
        self._notify(event, *arguments)
        self._finish_agreed = any(self.group.all_gather(self._wants_finish))
