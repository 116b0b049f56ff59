"""Callbacks that change the course of a run."""

from asr.support.log import log
from asr.training.callbacks import Callback
from asr.training.events import EpochResult, Validation
from asr.training.loop import Trainer


class EarlyStopping(Callback):
    """It keeps no state: the progress counts the validations, alike on all ranks."""

    _has_asked = False

    def on_start(self, trainer: Trainer) -> None:
        config, progress = trainer.config.early_stopping, trainer.progress
        is_stale = config.patience and progress.since_best >= config.patience
        if is_stale and progress.epoch >= config.min_epochs and not self._has_asked:
            self._has_asked = True
            trainer.request_finish()
            log.info(
                f"Stopping early: {progress.since_best} validations in a row brought no better "
                f"{trainer.config.evaluation.monitor}. Raise early_stopping.patience to go on."
            )

    def on_validation(self, trainer: Trainer, validation: Validation) -> None:
        if validation.in_mid_epoch:
            self.on_start(trainer)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        self.on_start(trainer)


class Unfreezing(Callback):
    def after_step(self, trainer: Trainer) -> None:
        updates = trainer.progress.updates
        if any(rule.frozen_for == updates for rule in trainer.strategy.rules.values()):
            log.info(f"After {updates} updates, the encoder starts to learn.")
            trainer.strategy.unfreeze(updates)
            trainer.warm_up()
