"""Where a run stands. With the weights and the optimiser's state, this is all that it needs."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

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
    records: list[str] = field(default_factory=list)  # The lines of metrics.jsonl.

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.position, self.seconds = epoch, 0, 0.0
        self.train, self.too_long, self.skipped_updates = Counts(), [], 0

    def note_validation(self, counts: Counts) -> bool:
        """Keep the best scores, and say whether the CER is a new best."""
        summary = counts.summary()
        improved = summary["cer"] < self.best["cer"]
        for key, best in self.best.items():
            if summary[key] is not None and summary[key] < best:
                self.best[key] = summary[key]
        return improved

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Progress":
        return cls(**{**state, **{key: Counts(**state[key]) for key in ("train", "recent")}})
