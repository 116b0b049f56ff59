"""The epoch loop. Logging, saving and profiling hang on it as callbacks."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from asr.config import Config
from asr.data.batch import Batch
from asr.data.dataset import Data
from asr.data.loader import plan_updates
from asr.engine import fit
from asr.engine.evaluation import score_split
from asr.engine.feeding import feed
from asr.engine.meters import Meter, Tally
from asr.engine.optimizer import Optimizer
from asr.engine.progress import Progress
from asr.engine.signals import Stopped, StopRequest
from asr.engine.step import Step
from asr.engine.strategy import Strategy
from asr.engine.timers import Timers
from asr.errors import InputError, RunError, shortlist
from asr.reporting.log import log
from asr.reporting.timing import RankTime

if TYPE_CHECKING:
    from asr.engine.callbacks import Callback

# Meters and timers are read, and summed over the ranks, at least this often.
_SYNC_STEPS = 100


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # Counted from 1.
    progress: Progress  # As it stood after the epoch's last update.
    validation: Tally
    improved: bool
    timing: list[RankTime]


class Trainer:
    def __init__(
        self,
        config: Config,
        data: Data,
        strategy: Strategy,
        progress: Progress,
        stop: StopRequest,
        callbacks: Sequence[Callback],
    ) -> None:
        self.config, self.data, self.strategy, self.progress = config, data, strategy, progress
        self.group, self.stop, self.callbacks = strategy.group, stop, callbacks
        self.optimizer = Optimizer(strategy, config.optim)
        self.meter = Meter(strategy.system.criterion, data.hypothesis, training=True)
        self.timers = Timers(self.group.device)
        self.step = Step(strategy, self.optimizer, self.meter, self.timers, config.seed)
        self.updates_per_epoch = 0

    def fit(self) -> None:
        if self.progress.epoch >= self.config.optim.epochs:
            log.info("All %d epochs are done. Raise optim.epochs to go on.", self.progress.epoch)
        with contextlib.ExitStack() as closing:
            for callback in self.callbacks:
                closing.callback(callback.close, self)
            try:
                while self.progress.epoch < self.config.optim.epochs:
                    self._train_epoch()
                    self._end_epoch()
            except Stopped:
                self._notify("on_stop")
                raise

    def _train_epoch(self) -> None:
        config, progress, timers, group = self.config, self.progress, self.timers, self.group
        timers.reset()
        with timers.phase("train_total"):
            updates = plan_updates(
                self.data, config.optim, "train", progress.epoch, group.rank, group.size
            )
            self.updates_per_epoch = len(updates)
            self.optimizer.set_epoch(progress.epoch)
            self._notify("on_epoch_start")
            with feed(updates, config.data, group, progress.position) as loader:
                while progress.position < len(updates):
                    started = time.perf_counter()
                    self._notify("before_step")
                    with timers.phase("ds_fetch"):
                        batches = next(loader)
                    # Clocks and signals differ between ranks, so they vote.
                    save_wanted = any(callback.wants_save(self) for callback in self.callbacks)
                    votes = [save_wanted, self._diverged(), *self.stop.votes()]
                    save, diverged, *stop_votes = self.step(batches, progress.updates + 1, votes)
                    self._advance(batches, time.perf_counter() - started, sync=bool(diverged))
                    with timers.phase("callbacks"):
                        self._notify("after_step", bool(save))
                    timers.steps += 1
                    if number := self.stop.agreed(stop_votes):
                        raise Stopped(number)
            with timers.phase("metrics"):
                self.sync_meters()

    def _advance(self, batches: Sequence[Batch], seconds: float, sync: bool) -> None:
        self.progress.position += 1
        self.progress.updates += 1
        self.progress.seconds += seconds
        self.timers.audio_seconds += sum(batch.seconds for batch in batches)
        self.timers.padded_seconds += sum(batch.padded_seconds for batch in batches)
        if sync or self.progress.updates % _SYNC_STEPS == 0:
            with self.timers.phase("metrics"):
                self.sync_meters()

    def _end_epoch(self) -> None:
        progress = self.progress
        if progress.train.too_long == progress.train.utterances:
            names = shortlist(progress.too_long) or "none could be read"
            raise InputError(f"No training target fits its frames ({names}). {fit.ADVICE}")
        with self.timers.phase("test_total"):
            system = self.strategy.system
            tally = score_split(system, self.data, self.config, "validation", self.group, self.stop)
        improved = progress.note_validation(tally.counts)
        timing = self.group.all_gather(self.timers.summary())
        result = EpochResult(progress.epoch + 1, copy.copy(progress), tally, improved, timing)
        progress.start_epoch(progress.epoch + 1)
        self._notify("on_epoch_end", result)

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
