"""Tabulate a sweep's results by run, and by setting with the mean and deviation."""

import collections
import csv
import io
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from asr.config.schema import SCORES, EvaluationConfig
from asr.reporting.tables import as_columns
from asr.runs.folder import RunFolder
from asr.runs.outputs import ResultFiles
from asr.runs.scores import RunScores
from asr.sweeps.grid import Trial
from asr.text.normalised import headline_of

Row = dict[str, Any]
Settings = tuple[tuple[str, str], ...]

FILES = ("results.csv", "summary.csv")
DATA = "validation_data"  # A column that is there only if the settings differ in it.

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def write(
    tables: ResultFiles, trials: Sequence[Trial], statuses: list[str], config: EvaluationConfig
) -> list[Row]:
    """Write both tables, and return the settings' rows, the best first."""
    names, runs = [*SCORES, *config.metrics], []
    groups: dict[Settings, list[Row]] = collections.defaultdict(list)
    hashes: dict[Settings, dict[object, str]] = collections.defaultdict(dict)
    for trial, status in zip(trials, statuses):
        scores, data = _scores(tables.folder / trial.name, names) if status == "done" else ({}, "")
        labels = {"run": trial.name, **trial.settings, "seed": trial.seed, "fold": trial.fold}
        runs.append(labels | {"status": status, **scores})
        groups[settings := tuple(trial.settings.items())].append(scores)
        hashes[settings] |= {(trial.seed, trial.fold): data} if data else {}
    summary = [dict(settings) | _spread(members) for settings, members in groups.items()]
    if len(set(numbers := list(_number_by_data(hashes.values())))) > 1:
        summary = [row | {DATA: number} for row, number in zip(summary, numbers)]

    def rank(row: Row) -> tuple[int, int, float]:
        # A mean over only the folds or seeds that survived does not compare with a whole one.
        mean = row.get(f"{config.monitor}_mean")
        sign = 1 if config.direction == "min" else -1
        return row.get(DATA, 0), -row["runs"], math.inf if mean is None else sign * mean

    summary.sort(key=rank)
    tables.write(dict(zip(FILES, [as_csv(runs), as_csv(summary)])))
    return summary


def _number_by_data(settings: Iterable[dict[object, str]]) -> Iterator[int]:
    """Number settings from 1, alike where the validation data's hashes agree by seed and fold."""
    kinds: list[dict[object, str]] = []
    for hashes in settings:
        agree = (all(kind.get(key, data) == data for key, data in hashes.items()) for kind in kinds)
        index = next((n for n, agrees in enumerate(agree) if agrees), len(kinds))
        if index == len(kinds):
            kinds.append({})
        kinds[index] |= hashes
        yield index + 1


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
    """Put an apostrophe before a cell that starts like a formula, or a spreadsheet would run it."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not _NUMBER.fullmatch(value) else value


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _scores(run: Path, names: list[str]) -> tuple[Row, str | None]:
    """Return the best weights' validation and test scores, and a hash of the validation data."""
    measured = RunScores(RunFolder(run))
    if not (best := measured.validation()):
        return {}, None
    validation = headline_of(best["validation"])
    scores = {"best_epoch": best["epoch"]} | {name: validation.get(name) for name in names}
    for split, test in measured.tests().items():
        scores |= {f"{split}_{name}": headline_of(test).get(name) for name in names}
    return scores, best.get("data")


def _spread(members: Sequence[Row]) -> Row:
    row: Row = {"runs": sum(map(bool, members))}
    for name in _columns(members):
        values = [member[name] for member in members if member.get(name) is not None]
        row[f"{name}_mean"] = statistics.fmean(values) if values else None
        row[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
    return row
