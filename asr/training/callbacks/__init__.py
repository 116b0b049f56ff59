"""All that hangs on the loop."""

from asr.evaluation.meters import Tally
from asr.training.events import EpochResult, Validation
from asr.training.loop import Trainer


class Callback:
    """Every rank gets every event."""

    def on_start(self, trainer: Trainer) -> None:
        """A run starts or continues."""

    def on_epoch_start(self, trainer: Trainer) -> None: ...

    def before_step(self, trainer: Trainer) -> None: ...

    def after_step(self, trainer: Trainer) -> None: ...

    def on_sync(self, trainer: Trainer, tally: Tally) -> None:
        """`tally` is what all ranks found since the last time."""

    def on_validation(self, trainer: Trainer, validation: Validation) -> None: ...

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None: ...

    def on_finish(self, trainer: Trainer) -> None:
        """The budget is spent, or the ranks have agreed to finish early."""

    def on_stop(self, trainer: Trainer) -> None:
        """The ranks have agreed to stop, for a signal or because one cannot get its data."""

    def close(self, trainer: Trainer) -> None:
        """Called however the run ends, so other ranks may be gone."""
