"""Show a run's progress, as log lines and as a bar on a terminal."""

import math
import time

import rich.progress
from rich.console import Console

from asr.evaluation.meters import Tally
from asr.evaluation.scoring import log_omissions
from asr.reporting import lines, timing
from asr.runs.progress import Progress
from asr.support.errors import shortlist
from asr.support.log import clock, log
from asr.training.callbacks import Callback
from asr.training.loop import EpochResult, Trainer, Validation

_LOSS_SCALE_NOTE = " fp16 skips a few while it finds its loss scale."
_REDRAW_SECONDS = 0.2


class Reporter(Callback):
    def __init__(self) -> None:
        self._reported_too_long: set[str] = set()
        self._omitted: dict[str, tuple[int, int]] = {}
        self._has_trained = False
        self._bottleneck: str | None = None

    def on_epoch_start(self, trainer: Trainer) -> None:
        if (epoch := trainer.progress.epoch + 1) % trainer.config.log.every_epochs == 0:
            log.info(f"Epoch {epoch} started. ")

    def after_step(self, trainer: Trainer) -> None:
        self._has_trained = True
        progress, interval = trainer.progress, trainer.config.log.every_steps
        if interval and progress.updates % interval == 0:
            trainer.sync_meters()
            log.info(f"Update {progress.updates}: {lines.scores(progress.recent)}")

    def on_sync(self, trainer: Trainer, tally: Tally) -> None:
        for error in sorted(tally.unreadable):
            log.warning(f"Skipped: {error}")
        for update, utterances in tally.skipped.items():
            causes_first = sorted(utterances, key=lambda name: "(loss " not in name)
            usual = _LOSS_SCALE_NOTE if trainer.optimizer.scales_loss else ""
            log.warning(
                f"Update {update} was skipped for a non-finite loss or gradient. Its utterances: "
                f"{shortlist(causes_first, 64)}.{usual}"
            )

    def on_validation(self, trainer: Trainer, validation: Validation) -> None:
        # A validation at an epoch's end is logged after the epoch's own line.
        if validation.in_mid_epoch:
            self._log_validation(trainer, validation)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        done, config = result.progress, trainer.config
        self._log_too_long(done.too_long, trainer.system.misfit_advice)
        if result.epoch % config.log.every_epochs and result.epoch != config.optim.epochs:
            return
        rate = done.learning_rate
        log.info(lines.epoch_complete(result.epoch, done.updates, done.train, done.seconds, rate))
        if result.validation:
            self._log_validation(trainer, result.validation)
        log.info(lines.timing(timing.timer_means(result.timing)))
        log.info(lines.pace(rate, timing.audio_speed(result.timing), _seconds_left(trainer, done)))
        self._log_table(result.timing, config.log.timing_table)
        for sentence in timing.fallbacks(result.timing):
            log.warning(sentence)

    def on_finish(self, trainer: Trainer) -> None:
        progress, optim = trainer.progress, trainer.config.optim
        if optim.max_steps and progress.updates >= optim.max_steps:
            advice = "" if self._has_trained else " Raise optim.max_steps to go on."
            log.info(f"All {progress.updates} updates are done.{advice}")
        elif not self._has_trained and optim.epochs and progress.epoch >= optim.epochs:
            log.info(f"All {progress.epoch} epochs are done. Raise optim.epochs to go on.")

    def _log_table(self, ranks: list[timing.RankTime], is_asked_for: bool | None) -> None:
        before, self._bottleneck = self._bottleneck, timing.bottleneck_name(ranks)
        is_shown = self._bottleneck != before if is_asked_for is None else is_asked_for
        (log.info if is_shown else log.debug)(f"{timing.table(ranks)}\n{timing.bottleneck(ranks)}")

    def _log_validation(self, trainer: Trainer, validation: Validation) -> None:
        for number, (name, tally) in enumerate(validation.tallies.items()):
            omitted = tally.counts.too_long, tally.counts.unreadable
            if omitted != self._omitted.get(name):
                self._omitted[name] = omitted
                log_omissions(tally, name)
            if number:
                log.info(f"Validation on {name}: {lines.scores(tally.counts)}")
            elif trainer.progress.updates:
                log.info(lines.validation(tally.counts, trainer.progress.best))
            else:
                log.info(f"Before the first update: {lines.scores(tally.counts)}")
            effect = "these rates lead" if number else "these rates choose the best weights"
            if line := lines.normalised(validation.scores[name], effect):
                log.info(line)
            if metrics := trainer.scorer.metrics:
                values = (f"{key} {validation.scores[name][key]:.3f}" for key in metrics)
                log.info(f"Metrics on {name}: {', '.join(values)}")

    def _log_too_long(self, too_long: list[str], advice: str) -> None:
        if too_long:
            new = sorted(set(too_long) - self._reported_too_long)
            self._reported_too_long.update(new)
            detail = f": {shortlist(new, 20)}. {advice} asr.check lists all" if new else ""
            log.warning(
                f"{len(too_long)} training targets were too long for their frames, and left out of "
                f"the loss{detail}."
            )


def _seconds_left(trainer: Trainer, done: Progress) -> float:
    """Estimate the time left, if the updates to come take as long as this epoch's."""
    optim = trainer.config.optim
    by_epochs = ((optim.epochs or math.inf) - done.epoch - 1) * done.position
    updates = min(by_epochs, (optim.max_steps or math.inf) - done.updates)
    return max(updates, 0) * done.seconds / done.position


class ProgressBar(Callback):
    """Draws on rank 0, whose loss and speed stand for all ranks', so that it waits for nothing."""

    _bar: rich.progress.Progress | None = None

    def on_epoch_start(self, trainer: Trainer) -> None:
        progress, optim = trainer.progress, trainer.config.optim
        epoch, position, total = progress.epoch + 1, progress.position, trainer.updates_per_epoch
        epochs = optim.epochs or 0
        if optim.max_steps:
            needed = math.ceil((optim.max_steps - progress.updates + position) / total)
            epochs = min(progress.epoch + needed, optim.epochs or optim.max_steps)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(f"Epoch {epoch}/{epochs}"),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=Console(stderr=True, soft_wrap=True),
            auto_refresh=False,  # Loader workers are forked, which a drawing thread makes unsafe.
            transient=True,
        )
        self._task = self._bar.add_task("", total=total, completed=position)
        self._first, self._last = position, total * (1 + epochs - epoch)
        self._started = self._drawn = time.monotonic()
        self._bar.start()
        self._bar.console.show_cursor()  # A rank that is killed could not bring it back.

    def after_step(self, trainer: Trainer) -> None:
        assert self._bar
        now, done = time.monotonic(), trainer.progress.position
        if now - self._drawn < _REDRAW_SECONDS:
            return
        elapsed, self._drawn = now - self._started, now
        left = clock(elapsed / (done - self._first) * (self._last - done))
        speed = trainer.timers.audio_seconds * trainer.group.size / elapsed
        text = f"loss {trainer.meter.recent_loss:.3f}  {speed:,.0f} s of audio/s  {left} left"
        self._bar.update(self._task, completed=done, description=text, refresh=True)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        self.close(trainer)

    def close(self, trainer: Trainer) -> None:
        if self._bar:
            self._bar.stop()

    on_finish = close
