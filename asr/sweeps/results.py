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
from asr.reporting.records import best_validation, read_records
from asr.reporting.tables import as_columns
from asr.support.files import write_output
from asr.sweeps.grid import Trial

Row = dict[str, Any]

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass
class Outcome:
    trial: Trial
    folder: Path
    status: str = "waiting"


def write(folder: Path, outcomes: Sequence[Outcome], config: EvaluationConfig) -> list[Row]:
    """Write both files, and return the settings from the best down."""
    names = [*SCORES, *config.metrics]
    scores = [
        _scores(outcome.folder, names) if outcome.status == "done" else {} for outcome in outcomes
    ]
    runs = [
        {"run": outcome.folder.name, **outcome.trial.settings, "seed": outcome.trial.seed}
        | {"fold": outcome.trial.fold, "status": outcome.status, **own}
        for outcome, own in zip(outcomes, scores)
    ]
    groups: dict[tuple[tuple[str, str], ...], list[Row]] = {}
    for outcome, own in zip(outcomes, scores):
        groups.setdefault(tuple(outcome.trial.settings.items()), []).append(own)
    summary = [dict(settings) | _spread(members) for settings, members in groups.items()]

    def rank(row: Row) -> tuple[int, float]:
        # A mean over only the folds or seeds that survived does not compare with a whole one.
        mean = row.get(f"{config.monitor}_mean")
        sign = 1 if config.direction == "min" else -1
        return -row["runs"], math.inf if mean is None else sign * mean

    summary.sort(key=rank)
    write_output(folder / "results.csv", as_csv(runs))
    write_output(folder / "summary.csv", as_csv(summary))
    return summary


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


def _scores(run: Path, names: list[str]) -> Row:
    """Those of the best checkpoint, on the first validation set and in the final test."""
    records = read_records(run)
    if not (best := best_validation(records)):
        return {}
    scores = {"best_epoch": best["epoch"]} | {name: best["validation"].get(name) for name in names}
    for split, found in records[-1].get("test", {}).items():
        scores |= {f"{split}_{name}": found.get(name) for name in names}
    return scores


def _spread(members: Sequence[Row]) -> Row:
    row: Row = {"runs": sum(map(bool, members))}
    for name in _columns(members):
        values = [member[name] for member in members if member.get(name) is not None]
        row[f"{name}_mean"] = statistics.fmean(values) if values else None
        row[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
    return row
