"""The progress bar on a terminal."""

import math

from asr.reporting.bar import EpochBar
from asr.training.callbacks import Callback
from asr.training.events import EpochResult
from asr.training.loop import Trainer


class ProgressBar(Callback):
    """For rank 0, whose loss and speed stand for all ranks', so that drawing waits for nothing."""

    _bar: EpochBar | None = None

    def on_epoch_start(self, trainer: Trainer) -> None:
        progress, optim = trainer.progress, trainer.config.optim
        epoch, position, total = progress.epoch + 1, progress.position, trainer.updates_per_epoch
        epochs = optim.epochs or 0
        if optim.max_steps:
            needed = math.ceil((optim.max_steps - progress.updates + position) / total)
            epochs = min(progress.epoch + needed, optim.epochs or optim.max_steps)
        self._bar = EpochBar(epoch, epochs, position, total, epochs - epoch)

    def after_step(self, trainer: Trainer) -> None:
        assert self._bar
        audio_seconds = trainer.timers.audio_seconds * trainer.group.size
        self._bar.update(trainer.progress.position, trainer.meter.recent_loss, audio_seconds)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        self.close(trainer)

    def on_finish(self, trainer: Trainer) -> None:
        self.close(trainer)

    def close(self, trainer: Trainer) -> None:
        if self._bar:
            self._bar.close()
