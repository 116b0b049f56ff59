"""Keep the finished work of a job that writes a manifest, so that a kill loses almost none.

MANIFEST.progress/settings.json   the format's version, and hashes of what decides the results
MANIFEST.progress/.written        the checksum of each manifest that the job has written so far
MANIFEST.progress/NAME.jsonl      one a process: on each line, the results of some parts by key
"""

import contextlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asr.runs.folder import acquire_lock
from asr.support.errors import InputError
from asr.support.files import as_bytes, as_json, stored_json, write_atomically, writing
from asr.support.ledger import Ledger

FORMAT_VERSION = 1

_REASSURANCE = "The same command then continues."
Row = dict[str, Any]


class PartResult(NamedTuple):
    rows: list[Row]  # The manifest's rows, whatever their scores, and without id and audio.
    counts: dict[str, float]
    notes: list[str]  # For the log.


class Journal:
    def __init__(self, manifest: Path) -> None:
        self.folder = manifest.with_name(f"{manifest.name}.progress")
        self._settings = self.folder / "settings.json"
        self.ledger = Ledger(self.folder)
        self._file: Path | None = None

    @contextlib.contextmanager
    def opened(self, settings: str, inputs: dict[str, str], overwrite: bool) -> Iterator[None]:
        """Lock the folder for one job. Work under other settings is discarded if `overwrite`.

        `inputs` has a hash of each further thing that the results depend on, by its name.
        """
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / "lock").open("ab")
        with lock:
            if not acquire_lock(lock.fileno()):
                raise InputError(
                    f"Another job is writing to {self.folder}. Stop it, or choose another --output."
                )
            change = self._first_change(settings, inputs)
            outdated = list(self.folder.glob("*.jsonl")) if change else []
            if outdated and not overwrite:
                raise InputError(
                    f"{self.folder} holds work that was done with other {change}. Give those to "
                    "continue it, or pass --overwrite to start afresh."
                )
            stored = {"version": FORMAT_VERSION, "settings": settings, "inputs": inputs}
            with writing(self.folder):
                for path in outdated:
                    path.unlink()
                write_atomically(self._settings, as_json(stored))
            yield

    def _first_change(self, settings: str, inputs: dict[str, str]) -> str | None:
        if not self._settings.exists():
            return "weights or settings"
        with stored_json(self._settings, FORMAT_VERSION) as stored:
            if stored["settings"] != settings:
                return "weights or settings"
            before = dict(stored.get("inputs", inputs))
        return next((name for name in inputs if before.get(name) != inputs[name]), None)

    def add(self, results: dict[str, PartResult]) -> None:
        # Each process has its own file, so that nothing follows a line that a kill has cut short.
        self._file = self._file or self.folder / f"{uuid.uuid4().hex}.jsonl"
        with writing(self._file, _REASSURANCE), self._file.open("ab") as file:
            file.write(as_bytes(as_json({key: results[key]._asdict() for key in results})))
            file.flush()
            os.fsync(file.fileno())

    def locations(self) -> dict[str, tuple[Path, int]]:
        """Return each finished part's file and offset. A damaged line counts as not done."""
        locations: dict[str, tuple[Path, int]] = {}
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                for line in file:
                    offset = file.tell() - len(line)
                    with contextlib.suppress(ValueError):
                        locations |= dict.fromkeys(json.loads(line), (path, offset))
        return locations

    def read(self, keys: Iterable[str]) -> Iterator[PartResult | None]:
        """Yield the result for each key, or None for a part that is not done."""
        locations, last, results = self.locations(), None, {}
        for key in keys:
            if (location := locations.get(key)) and location != last:
                with location[0].open("rb") as file:
                    file.seek(location[1])
                    last, results = location, json.loads(file.readline())
            yield PartResult(**results[key]) if location else None

    def remove(self) -> None:
        """Delete the journal's files, and its folder unless that holds any other file."""
        with contextlib.suppress(OSError):
            bookkeeping = [self._settings, self.ledger.path, self.folder / "lock"]
            for path in [*self.folder.glob("*.jsonl"), *bookkeeping]:
                path.unlink(missing_ok=True)
            self.folder.rmdir()
