"""The base class of callbacks, and early stopping."""

from asr.evaluation.meters import Tally
from asr.support.log import log
from asr.training.loop import EpochResult, Trainer, Validation


class Callback:
    """Receives the events of a run. Every rank gets every event."""

    def on_start(self, trainer: Trainer) -> None:
        """Called when a run starts or continues."""

    def on_epoch_start(self, trainer: Trainer) -> None: ...

    def before_step(self, trainer: Trainer) -> None: ...

    def after_step(self, trainer: Trainer) -> None: ...

    def on_sync(self, trainer: Trainer, tally: Tally) -> None:
        """Called with what all ranks have counted since the last call."""

    def on_validation(self, trainer: Trainer, validation: Validation) -> None: ...

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None: ...

    def on_finish(self, trainer: Trainer) -> None:
        """Called when the budget is spent, or the ranks have agreed to finish early."""

    def on_stop(self, trainer: Trainer) -> None:
        """Called when the ranks have agreed to stop, for a signal or a fault in the data."""

    def close(self, trainer: Trainer) -> None:
        """Called however the run ends, so other ranks may be gone."""


class EarlyStopping(Callback):
    """Ends a run that has stopped improving. The progress counts the validations on all ranks."""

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
