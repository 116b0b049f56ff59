"""What the page is given of a run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy import ndarray

from asr.reporting.records import Record


class Transitions(NamedTuple):
    names: list[str]
    scores: ndarray  # [to, from]


@dataclass
class Run:
    name: str
    config: dict[str, Any]
    records: list[Record]
    start: dict[str, Any] | None = None  # The last entry of its provenance.
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    worst_split: str = ""
    worst: list[dict[str, Any]] = field(default_factory=list)
    transitions: Transitions | None = None
