"""When to save. The state is copied between steps, and written in the background."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from asr.config.schema import CheckpointConfig
from asr.engine.callbacks import Callback
from asr.engine.loop import EpochResult, Trainer
from asr.engine.progress import Progress
from asr.engine.run_folder import RunFolder


class Saver(Callback):
    def __init__(
        self,
        folder: RunFolder,
        config: CheckpointConfig,
        description: dict[str, Any],
        best_weights: dict[str, Tensor] | None,
        progress: Progress,
    ) -> None:
        self.folder, self.config, self.description = folder, config, description
        self.best_weights = best_weights
        self._saved = progress.epoch, progress.updates
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1, "saver")
        self._writing: Future[None] | None = None

    def wants_save(self, trainer: Trainer) -> bool:
        minutes = self.config.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def after_step(self, trainer: Trainer, save_wanted: bool) -> None:
        if self._writing and self._writing.done():
            self._finish_writing()
        interval = self.config.every_steps
        if save_wanted or (interval and trainer.progress.updates % interval == 0):
            self._save(trainer)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        interval = self.config.every_epochs
        is_last = result.epoch == trainer.config.optim.epochs
        if result.improved or is_last or (interval and result.epoch % interval == 0):
            self._save(trainer, result.improved)

    def on_stop(self, trainer: Trainer) -> None:
        self._save(trainer)

    def close(self, trainer: Trainer) -> None:
        self._finish_writing()

    def _save(self, trainer: Trainer, is_best: bool = False) -> None:
        progress = trainer.progress
        if self._saved == (progress.epoch, progress.updates):
            return
        self._finish_writing()  # One copy at a time bounds the memory.
        trainer.sync_meters()
        weights, optimizer = trainer.strategy.weights(), trainer.optimizer.state_dict()
        self.best_weights = weights if is_best else self.best_weights
        self._saved, self._saved_at = (progress.epoch, progress.updates), time.monotonic()
        if trainer.group.rank == 0:
            state = self.description | {
                "weights": weights,
                "best_weights": self.best_weights,
                "optimizer": optimizer,
                "progress": progress.state_dict(),
            }
            self._writing = self._writer.submit(self.folder.save, state, self.config.keep, is_best)

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
