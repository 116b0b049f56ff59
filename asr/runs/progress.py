"""Track a run's progress. With the weights and the optimiser's state, it is enough to resume."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from asr.config import Config
from asr.text.counts import ErrorCounts
from asr.text.normalised import headline_of


@dataclass
class Progress:
    epoch: int = 0  # Complete epochs.
    position: int = 0  # Updates done in the current epoch.
    updates: int = 0  # Updates done in all, the skipped ones too.
    seconds: float = 0.0  # Training time in the current epoch.
    train: ErrorCounts = field(default_factory=ErrorCounts)  # This epoch's errors, over all ranks.
    recent: ErrorCounts = field(default_factory=ErrorCounts)  # Since the last step record.
    too_long: list[str] = field(default_factory=list)  # This epoch's ids whose targets do not fit.
    skipped_updates: int = 0  # In the current epoch.
    best: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("loss", "cer", "wer"), math.inf)
    )
    best_monitored: float | None = None
    # The score of the best weights, while they come from later than the point that was restored.
    # Patience and the plateau schedule go by the run's own history, as if it had not been there.
    later_best: float | None = None
    criteria: list[Any] | None = None  # The conditions under which the best scores were measured.
    learning_rate: float = 0.0  # The rate that the last update used.
    validated_at: int = -1  # The updates done at the last validation.
    since_best: int = 0  # Validations since a new best.
    since_cut: int = 0  # Validations since a new best, or since the plateau schedule's last cut.
    cuts: int = 0
    records: list[str] = field(default_factory=list)  # The lines of metrics.jsonl.

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.position, self.seconds = epoch, 0, 0.0
        self.train, self.too_long, self.skipped_updates = ErrorCounts(), [], 0

    def advance(self, seconds: float, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self.position += 1
        self.updates += 1
        self.seconds += seconds

    def note_validation(self, scores: dict[str, Any], config: Config) -> bool:
        """Keep the best scores, and say whether these weights are now the best."""
        value = headline_of(scores)[config.evaluation.monitor]
        improved = self._note_scores(scores, config) or config.data.train_on_validation
        is_best = improved
        if self.later_best is not None and not config.data.train_on_validation:
            is_best = value == self.later_best or is_better(value, self.later_best, config)
        if is_best and self.later_best is not None:
            self.best_monitored, self.later_best = value, None
        self._count_validation(improved, config)
        return is_best

    def rescore_best(self, scores: dict[str, Any], config: Config) -> None:
        """Replace the best scores with those of the best weights under new conditions."""
        self.best, self.best_monitored, self.later_best = Progress().best, None, None
        self._note_scores(scores, config)

    def score_of_best_weights(self) -> float | None:
        return self.best_monitored if self.later_best is None else self.later_best

    def rewound(self, epoch: int, updates_per_epoch: int, config: Config) -> "Progress":
        """Rebuild the progress after `epoch` from the records. The best weights stay the best."""
        past = Progress(epoch, later_best=self.score_of_best_weights(), criteria=self.criteria)
        past.records = [line for line in self.records if json.loads(line)["epoch"] <= epoch]
        for record in map(json.loads, past.records):
            past.updates, past.learning_rate = record["updates"], record["learning_rate"]
            if scores := record.get("validation"):
                improved = past._note_scores({config.evaluation.monitor: None} | scores, config)
                past._count_validation(improved or record["is_best"], config)
        if not past.records:  # The run began from imported weights.
            past.updates = epoch * updates_per_epoch
        return past

    def _count_validation(self, improved: bool, config: Config) -> None:
        self.validated_at = self.updates
        self.since_best = 0 if improved else self.since_best + 1
        self.since_cut = 0 if improved else self.since_cut + 1
        if config.optim.schedule == "plateau" and self.since_cut >= config.optim.plateau_patience:
            self.cuts, self.since_cut = self.cuts + 1, 0

    def _note_scores(self, scores: dict[str, Any], config: Config) -> bool:
        for key, best in self.best.items():
            if scores[key] is not None and scores[key] < best:
                self.best[key] = scores[key]
        value = headline_of(scores)[config.evaluation.monitor]
        if improved := is_better(value, self.best_monitored, config):
            self.best_monitored = value
        return improved

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Progress":
        counts: dict[str, Any] = {key: ErrorCounts(**state[key]) for key in ("train", "recent")}
        return cls(**state | counts)


def is_better(score: float | None, other: float | None, config: Config) -> bool:
    """Say whether `score` beats `other` on the monitor. Any number beats None or NaN."""
    if score is None or math.isnan(score):
        return False
    if other is None or math.isnan(other):
        return True
    return score < other if config.evaluation.direction == "min" else score > other
