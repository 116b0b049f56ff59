"""The HTML report."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from numpy import ndarray

from asr.reporting import Record
from asr.text.mistakes import AlignedPair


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
class RunReport:
    name: str
    config: dict[str, Any]
    records: list[Record]
    best: Record | None = None  # The validation of its best weights.
    start: dict[str, Any] | None = None  # The last entry of its provenance.
    splits: list[SplitErrors] = field(default_factory=list)  # Those for validation first.
    transitions: Transitions | None = None


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": _data_url, "number": _number, "wrong": _wrong}
    return environment.get_template(template).render(values)


def _wrong(words: list[list[AlignedPair]]) -> int:
    return sum(said != heard for word in words for said, heard in word)


def _data_url(content: str | bytes, kind: str = "image/svg+xml") -> str:
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content)
    return f"data:{kind};base64,{encoded.decode()}"


def _number(value: Any, places: int = 2) -> str:
    return f"{value:,.{places}f}" if isinstance(value, int | float) else "–"
