"""Where a run stands. With the weights and the optimiser's state, this is all that it needs."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from asr.config import Config
from asr.text.counts import Counts


@dataclass
class Progress:
    epoch: int = 0  # Complete epochs.
    position: int = 0  # Updates done in the current epoch.
    updates: int = 0  # Updates done in all, the skipped ones too.
    seconds: float = 0.0  # Spent training in the current epoch.
    train: Counts = field(default_factory=Counts)  # Of the current epoch, over all ranks.
    recent: Counts = field(default_factory=Counts)  # Since the last step record.
    too_long: list[str] = field(default_factory=list)  # In the current epoch.
    skipped_updates: int = 0  # In the current epoch.
    best: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("loss", "cer", "wer"), math.inf)
    )
    best_monitored: float | None = None
    criteria: list[Any] | None = None  # By which that was scored.
    validated_at: int = -1  # The updates done at the last validation.
    since_best: int = 0  # Validations.
    since_cut: int = 0  # Validations since a new best, or since the plateau schedule's last cut.
    cuts: int = 0
    records: list[str] = field(default_factory=list)  # The lines of metrics.jsonl.

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.position, self.seconds = epoch, 0, 0.0
        self.train, self.too_long, self.skipped_updates = Counts(), [], 0

    def advance(self, seconds: float) -> None:
        self.position += 1
        self.updates += 1
        self.seconds += seconds

    def note_validation(self, scores: dict[str, Any], config: Config) -> bool:
        """Keep the best scores, and say whether the monitored one is a new best."""
        improved = self._note_scores(scores, config) or config.data.train_on_validation
        self.validated_at = self.updates
        self.since_best = 0 if improved else self.since_best + 1
        self.since_cut = 0 if improved else self.since_cut + 1
        if config.optim.schedule == "plateau" and self.since_cut >= config.optim.plateau_patience:
            self.cuts, self.since_cut = self.cuts + 1, 0
        return improved

    def rescore_best(self, scores: dict[str, Any], config: Config) -> None:
        """Take the best weights' scores under criteria that differ from those they won by."""
        self.best, self.best_monitored = Progress().best, None
        self._note_scores(scores, config)

    @staticmethod
    def criteria_of(config: Config) -> list[Any]:
        """What a best score depends on, beside the weights."""
        keys = config.evaluation
        return [keys.monitor, keys.direction, keys.validation_sets[0], keys.max_batches]

    def _note_scores(self, scores: dict[str, Any], config: Config) -> bool:
        for key, best in self.best.items():
            if scores[key] is not None and scores[key] < best:
                self.best[key] = scores[key]
        self.criteria = self.criteria_of(config)
        value, best_value = scores[config.evaluation.monitor], self.best_monitored
        if value is None or math.isnan(value):
            return False
        sign = 1 if config.evaluation.direction == "min" else -1
        if improved := best_value is None or sign * value < sign * best_value:
            self.best_monitored = value
        return improved

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Progress":
        return cls(**{**state, **{key: Counts(**state[key]) for key in ("train", "recent")}})
