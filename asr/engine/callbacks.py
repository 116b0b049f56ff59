"""The events of the loop, and the callbacks that report on it. Every rank gets every event."""

from pathlib import Path
from typing import Any

import torch

from asr.engine import fit
from asr.engine.evaluation import as_json, log_omissions
from asr.engine.loop import EpochResult, Trainer
from asr.engine.meters import Tally
from asr.engine.run_folder import RunFolder
from asr.errors import shortlist
from asr.files import writing
from asr.reporting import lines, timing
from asr.reporting.bar import EpochBar
from asr.reporting.log import log
from asr.text.counts import Counts


class Callback:
    def on_epoch_start(self, trainer: Trainer) -> None: ...

    def before_step(self, trainer: Trainer) -> None: ...

    def wants_save(self, trainer: Trainer) -> bool:
        """If any rank says yes before a step, all get `save_wanted` after it."""
        return False

    def after_step(self, trainer: Trainer, save_wanted: bool) -> None: ...

    def on_sync(self, trainer: Trainer, tally: Tally) -> None:
        """`tally` is what all ranks found since the last time."""

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None: ...

    def on_stop(self, trainer: Trainer) -> None:
        """The ranks have agreed to stop for a signal."""

    def close(self, trainer: Trainer) -> None:
        """Called however the run ends, so other ranks may be gone."""


class Reporter(Callback):
    """Writes the log lines and `metrics.jsonl`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._named: set[str] = set()
        self._omitted: tuple[int, int] = (0, 0)

    def on_epoch_start(self, trainer: Trainer) -> None:
        log.info("Epoch %d started. ", trainer.progress.epoch + 1)

    def after_step(self, trainer: Trainer, save_wanted: bool) -> None:
        progress, interval = trainer.progress, trainer.config.log.every_steps
        if interval and progress.updates % interval == 0:
            trainer.sync_meters()
            log.info("Update %d: %s", progress.updates, lines.scores(progress.recent))
            self._record(trainer, "step", progress.epoch + 1, train=progress.recent.summary())
            progress.recent = Counts()

    def on_sync(self, trainer: Trainer, tally: Tally) -> None:
        for error in sorted(tally.unreadable):
            log.warning("Skipped: %s", error)
        for update, utterances in tally.skipped.items():
            causes_first = sorted(utterances, key=lambda name: "(loss " not in name)
            usual = (
                " fp16 skips a few while it finds its loss scale." * trainer.optimizer.scales_loss
            )
            log.warning(
                "Update %d was skipped for a non-finite loss or gradient. Its utterances: %s.%s",
                update, shortlist(causes_first, 64), usual,
            )  # fmt: skip

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        done, rate = result.progress, trainer.optimizer.rate
        means = timing.timer_means(result.timing)
        log.info(
            "%s", lines.epoch_complete(result.epoch, done.updates, done.train, done.seconds, rate)
        )
        self._log_omissions(result)
        log.info("%s", lines.validation(result.validation.counts, done.best))
        log.info("%s", lines.timing(means))
        if trainer.config.log.timing_table:
            log.info("%s\n%s", timing.table(result.timing), timing.bottleneck(result.timing))
        self._record(
            trainer,
            "epoch",
            result.epoch,
            train=done.train.summary(),
            validation=result.validation.counts.summary(),
            skipped_updates=done.skipped_updates,
            timing_ms=means,
            audio_seconds_per_second=timing.audio_speed(result.timing),
            ranks=result.timing,
        )

    def _log_omissions(self, result: EpochResult) -> None:
        if too_long := result.progress.too_long:
            new = sorted(set(too_long) - self._named)
            self._named.update(new)
            detail = f": {shortlist(new, 20)}. {fit.ADVICE} asr.check lists all" if new else ""
            log.warning(
                "%d training targets were too long for their frames, and left out of the loss%s.",
                len(too_long), detail,
            )  # fmt: skip
        counts = result.validation.counts
        if (counts.too_long, counts.unreadable) != self._omitted:
            self._omitted = counts.too_long, counts.unreadable
            log_omissions(result.validation, "validation")

    def _record(self, trainer: Trainer, event: str, epoch: int, **values: Any) -> None:
        if trainer.group.rank == 0:
            where = {"event": event, "epoch": epoch, "updates": trainer.progress.updates}
            line = as_json({**where, "learning_rate": trainer.optimizer.rate, **values})
            trainer.progress.records.append(line)
            self.folder.add_record(line)


class ProgressBar(Callback):
    """For rank 0, whose loss and speed stand for all ranks', so that drawing waits for nothing."""

    _bar: EpochBar | None = None

    def on_epoch_start(self, trainer: Trainer) -> None:
        epoch, epochs = trainer.progress.epoch + 1, trainer.config.optim.epochs
        position, total = trainer.progress.position, trainer.updates_per_epoch
        self._bar = EpochBar(epoch, epochs, position, total, epochs - epoch)

    def after_step(self, trainer: Trainer, save_wanted: bool) -> None:
        assert self._bar
        audio_seconds = trainer.timers.audio_seconds * trainer.group.size
        self._bar.update(trainer.progress.position, trainer.meter.recent_loss, audio_seconds)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        self.close(trainer)

    def close(self, trainer: Trainer) -> None:
        if self._bar:
            self._bar.close()


class Profiler(Callback):
    """Writes a Chrome trace of the updates `first` to `last`."""

    def __init__(self, folder: Path, first: int, last: int) -> None:
        self.folder, self.first, self.last = folder, first, last
        self._profile: torch.profiler.profile | None = None
        self._written = False

    def before_step(self, trainer: Trainer) -> None:
        wanted = self.first <= trainer.progress.updates + 1 <= self.last
        if wanted and not self._profile:
            activities = [torch.profiler.ProfilerActivity.CPU]
            if trainer.group.device.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            self._profile = torch.profiler.profile(activities=activities)
            self._profile.start()
            trainer.timers.annotate = True
        elif not wanted:
            self._write(trainer)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        if trainer.progress.updates >= self.last:
            self._write(trainer)

    def close(self, trainer: Trainer) -> None:
        self._write(trainer)
        if not self._written:
            log.warning("--profile wrote nothing: update %d was not part of this run.", self.first)

    def _write(self, trainer: Trainer) -> None:
        if not self._profile:
            return
        profile, self._profile, trainer.timers.annotate = self._profile, None, False
        profile.stop()
        path = self.folder / f"rank{trainer.group.rank}.trace.json"
        with writing(path):
            self.folder.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(path))
        self._written = True
        log.info("The traces are in %s. Open them in Perfetto or chrome://tracing.", self.folder)
