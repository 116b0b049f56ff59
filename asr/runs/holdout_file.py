"""`holdout.json`: which speakers or utterances a run validates on, if it chose them itself."""

import contextlib
from dataclasses import asdict
from pathlib import Path

from asr.data.corpus.holdout import Holdout, Traces
from asr.data.dataset import Data
from asr.reporting.records import read_records
from asr.support.errors import InputError
from asr.support.files import as_json, read_json, stored_json

FORMAT_VERSION = 1


def content(data: Data) -> str:
    holdout = data.splits.holdout if data.splits else Holdout()
    return as_json({"version": FORMAT_VERSION, **asdict(holdout)})


def load(run: Path) -> Holdout | Traces:
    path = run / "holdout.json"
    if not path.exists():
        return _traces(run)
    with stored_json(path, FORMAT_VERSION) as saved:
        fold = saved["fold"] and (saved["fold"][0], saved["fold"][1])
        return Holdout(saved["unit"], tuple(int(value) % 2**64 for value in saved["hashes"]), fold)


def _traces(run: Path) -> Traces:
    """The records and `worst.json` name some of the utterances of the last validation."""
    ids: set[str] = set()
    count = 0
    with contextlib.suppress(InputError, LookupError, TypeError):
        last = [record for record in read_records(run) if record.get("validation")][-1]
        worst = read_json(run / "worst.json")
        if worst["split"] == "validation":
            ids = {row["id"] for row in last["samples"] + worst["worst"]}
            count = last["validation"]["utterances"]
    return Traces(frozenset(ids), count)
