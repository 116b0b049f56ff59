"""What the page is given of a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy import ndarray

from asr.reporting.records import Record


class Transitions(NamedTuple):
    names: list[str]
    scores: ndarray  # [to, from]


@dataclass
class SplitErrors:
    """Where a run goes wrong on one split."""

    name: str
    is_validation: bool  # Whether the run chose its best weights by it, or was tuned on it.
    worst: list[dict[str, Any]]  # Each with its `alignment` by words, and one by `characters`.
    analysis: dict[str, Any] | None = None  # An evaluation's; training's validation leaves none.
    character_confusions: list[dict[str, Any]] = field(default_factory=list)
    evaluation: Path | None = None  # The folder with its transcripts.
    weights: str = "best"  # Whose scores the evaluation has: "best", "last", "other" or "unknown".
    is_from_training: bool = False  # Whether `worst` are those of the last validation.


@dataclass
class Run:
    name: str
    config: dict[str, Any]
    records: list[Record]
    best: Record | None = None  # The validation of its best weights.
    start: dict[str, Any] | None = None  # The last entry of its provenance.
    splits: list[SplitErrors] = field(default_factory=list)  # Those for validation first.
    transitions: Transitions | None = None
