"""The data that the HTML report shows, and the filling of its templates."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from numpy import ndarray

from asr.reporting import Record
from asr.reporting.timing import RankTime
from asr.text.mistakes import AlignedPair


class Transitions(NamedTuple):
    names: list[str]
    scores: ndarray  # [to, from]


@dataclass
class SplitErrors:
    """A run's errors on one split."""

    name: str
    is_validation: bool  # True if the split chose the run's best weights, or tuned its search.
    worst: list[dict[str, Any]]  # Each with its `alignment` by words, and one by `characters`.
    analysis: dict[str, Any] | None = None  # Only an evaluation gives one, and training does not.
    character_confusions: list[dict[str, Any]] = field(default_factory=list)
    evaluation: Path | None = None  # The folder with its transcripts.
    weights: str = "best"  # The weights that were scored: "best", "last", "other" or "unknown".
    is_from_training: bool = False  # True if `worst` comes from training's last validation.


@dataclass
class RunReport:
    name: str
    config: dict[str, Any]
    records: list[Record]
    best: Record | None = None  # The validation of its best weights.
    verdict: list[str] = field(default_factory=list)  # What they gain over doing nothing.
    start: dict[str, Any] | None = None  # The last entry of its provenance.
    splits: list[SplitErrors] = field(default_factory=list)  # Validation splits come first.
    transitions: Transitions | None = None

    @property
    def ranks(self) -> list[RankTime]:
        """Each rank's timing in the last epoch that has any."""
        return next((record["ranks"] for record in self.records[::-1] if record.get("ranks")), [])


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": _data_url, "number": _number, "wrong": _count_errors}
    return environment.get_template(template).render(values)


def _count_errors(words: list[list[AlignedPair]]) -> int:
    return sum(reference != hypothesis for word in words for reference, hypothesis in word)


def _data_url(content: str | bytes, kind: str = "image/svg+xml") -> str:
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content)
    return f"data:{kind};base64,{encoded.decode()}"


def _number(value: Any, places: int = 2) -> str:
    return f"{value:,.{places}f}" if isinstance(value, int | float) else "–"
