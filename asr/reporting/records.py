"""Read `metrics.jsonl`, also while a run writes to it."""

import json
from pathlib import Path
from typing import Any

from asr.support.errors import InputError
from asr.support.files import read_lines

Record = dict[str, Any]


def read_records(run: Path) -> list[Record]:
    path, records = run / "metrics.jsonl", []
    lines = list(read_lines(path)) if path.exists() else []
    for number, line in lines:
        try:
            record = json.loads(line)
            records.append(record | {key: record[key] for key in ("event", "epoch", "updates")})
        except (ValueError, TypeError, KeyError, RecursionError):
            is_being_written = number == lines[-1][0] and line.lstrip().startswith("{")
            if not is_being_written:
                raise InputError(
                    f"{path}, line {number}: not a record. --restore writes the file anew."
                ) from None
    return records


def unnamed_best_validation(records: list[Record]) -> Record | None:
    """The best validation of a run whose records do not name their weights."""
    validations = [record for record in records if record.get("validation")]
    marked = [record for record in validations if record.get("is_best")]
    lowest = min(validations, key=lambda record: record["validation"]["cer"], default=None)
    best = marked[-1] if marked else lowest
    return None if not best or "weights" in best else best
