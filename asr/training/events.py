"""The events of the loop, and what they carry."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asr.evaluation.meters import Tally
    from asr.reporting.timing import RankTime
    from asr.runs.progress import Progress
    from asr.training.loop import Trainer


@dataclass(frozen=True)
class Validation:
    scores: dict[str, dict[str, Any]]  # Each set's loss, rates, counts and the user's metrics.
    improved: bool  # Whether these are the best weights so far.
    tallies: dict[str, Tally]
    in_mid_epoch: bool  # If not, `on_epoch_end` follows.


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # Counted from 1.
    progress: Progress  # As it stood after the epoch's last update.
    validation: Validation | None
    timing: list[RankTime]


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
