"""A sweep's results: a row a run, and a row a setting with its mean and deviation."""

import csv
import io
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr.config.schema import SCORES, EvaluationConfig
from asr.reporting.tables import as_columns
from asr.runs.folder import RunFolder
from asr.runs.outputs import ResultFiles
from asr.runs.scores import RunScores
from asr.sweeps.grid import Trial

Row = dict[str, Any]
Settings = tuple[tuple[str, str], ...]

FILES = ("results.csv", "summary.csv")
DATA = "validation_data"  # A column that is there only if the settings differ in it.

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass
class Outcome:
    trial: Trial
    folder: Path
    status: str = "waiting"


def write(tables: ResultFiles, outcomes: Sequence[Outcome], config: EvaluationConfig) -> list[Row]:
    """Write both files, and return the settings from the best down."""
    names = [*SCORES, *config.metrics]
    found = [
        _scores(each.folder, names) if each.status == "done" else ({}, None) for each in outcomes
    ]
    scores, contents = zip(*found)
    runs = [
        {"run": outcome.folder.name, **outcome.trial.settings, "seed": outcome.trial.seed}
        | {"fold": outcome.trial.fold, "status": outcome.status, **own}
        for outcome, own in zip(outcomes, scores)
    ]
    groups: dict[Settings, list[Row]] = {}
    for outcome, own in zip(outcomes, scores):
        groups.setdefault(tuple(outcome.trial.settings.items()), []).append(own)
    summary = [dict(settings) | _spread(members) for settings, members in groups.items()]
    kinds = _kinds_of_data(outcomes, contents)
    if len(set(kinds.values())) > 1:
        summary = [row | {DATA: kinds[settings]} for row, settings in zip(summary, groups)]

    def rank(row: Row) -> tuple[int, int, float]:
        # A mean over only the folds or seeds that survived does not compare with a whole one.
        mean = row.get(f"{config.monitor}_mean")
        sign = 1 if config.direction == "min" else -1
        return row.get(DATA, 0), -row["runs"], math.inf if mean is None else sign * mean

    summary.sort(key=rank)
    tables.write(dict(zip(FILES, [as_csv(runs), as_csv(summary)])))
    return summary


def _kinds_of_data(
    outcomes: Sequence[Outcome], contents: Sequence[str | None]
) -> dict[Settings, int]:
    """Number the settings from 1, alike where each seed and fold was validated on the same data."""
    validated: dict[Settings, dict[object, str]] = {}
    for outcome, content in zip(outcomes, contents):
        own = validated.setdefault(tuple(outcome.trial.settings.items()), {})
        own |= {(outcome.trial.seed, outcome.trial.fold): content} if content else {}
    kinds: list[dict[object, str]] = []
    numbers = {}
    for settings, own in validated.items():
        agree = (all(kind.get(key, own[key]) == own[key] for key in own) for kind in kinds)
        number = next((n for n, agrees in enumerate(agree) if agrees), len(kinds))
        if number == len(kinds):
            kinds.append({})
        kinds[number] |= own
        numbers[settings] = number + 1
    return numbers


def table(summary: Sequence[Row]) -> str:
    def cell(row: Row, column: str) -> str:
        if not column.endswith("_mean") or row.get(column) is None:
            return str(row.get(column, "-"))
        deviation = row[column.removesuffix("mean") + "std"]
        return f"{row[column]:.3f}" + ("" if deviation is None else f" ± {deviation:.3f}")

    columns = [column for column in _columns(summary) if not column.endswith("_std")]
    header = [column.removesuffix("_mean") for column in columns]
    return as_columns([header, *([cell(row, column) for column in columns] for row in summary)])


def as_csv(rows: Sequence[Row]) -> str:
    text, columns = io.StringIO(), _columns(rows)
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text).writerows([map(_as_text, line) for line in lines])
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads it."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not _NUMBER.fullmatch(value) else value


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _scores(run: Path, names: list[str]) -> tuple[Row, str | None]:
    """The best weights' validation and final test, and a hash of the data of that validation."""
    measured = RunScores(RunFolder(run))
    if not (best := measured.validation()):
        return {}, None
    scores = {"best_epoch": best["epoch"]} | {name: best["validation"].get(name) for name in names}
    for split, found in measured.tests().items():
        scores |= {f"{split}_{name}": found.get(name) for name in names}
    return scores, best.get("data")


def _spread(members: Sequence[Row]) -> Row:
    row: Row = {"runs": sum(map(bool, members))}
    for name in _columns(members):
        values = [member[name] for member in members if member.get(name) is not None]
        row[f"{name}_mean"] = statistics.fmean(values) if values else None
        row[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
    return row
