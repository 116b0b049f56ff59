"""What the loop's events carry."""

from dataclasses import dataclass
from typing import Any

from asr.evaluation.meters import Tally
from asr.reporting.timing import RankTime
from asr.runs.progress import Progress


@dataclass(frozen=True)
class Validation:
    scores: dict[str, dict[str, Any]]  # Each set's loss, rates, counts and the user's metrics.
    improved: bool  # Whether these are the best weights so far.
    tallies: dict[str, Tally]
    in_mid_epoch: bool  # If not, `on_epoch_end` follows.
    weights: str = ""  # Their fingerprint, on rank 0.


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # Counted from 1.
    progress: Progress  # As it stood after the epoch's last update.
    validation: Validation | None
    timing: list[RankTime]
