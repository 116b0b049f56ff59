"""The finished work of a job that writes a manifest, kept so that a kill loses almost none.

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


class PartResult(NamedTuple):
    rows: list[dict[str, Any]]  # Of the manifest, whatever their scores, and without id and audio.
    counts: dict[str, float]
    notes: list[str]  # For the log.


class Journal:
    def __init__(self, manifest: Path) -> None:
        self.folder = manifest.with_name(f"{manifest.name}.progress")
        self._settings = self.folder / "settings.json"
        self.ledger = Ledger(self.folder)
        self._own: Path | None = None

    @contextlib.contextmanager
    def opened(self, settings: str, inputs: dict[str, str], overwrite: bool) -> Iterator[None]:
        """Take the folder for one job. Work under other settings goes only if it may.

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
            if change := self._first_change(settings, inputs):
                self._discard_work(change, overwrite)
            stored = {"version": FORMAT_VERSION, "settings": settings, "inputs": inputs}
            with writing(self.folder):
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

    def _discard_work(self, change: str, overwrite: bool) -> None:
        if (files := list(self.folder.glob("*.jsonl"))) and not overwrite:
            raise InputError(
                f"{self.folder} holds work that was done with other {change}. Give those to "
                "continue it, or pass --overwrite to start afresh."
            )
        with writing(self.folder):
            for path in files:
                path.unlink()

    def add(self, results: dict[str, PartResult]) -> None:
        # A file of its own, so that nothing follows a line that a kill has cut short.
        self._own = self._own or self.folder / f"{uuid.uuid4().hex}.jsonl"
        with writing(self._own, _REASSURANCE), self._own.open("ab") as file:
            file.write(as_bytes(as_json({key: own._asdict() for key, own in results.items()})))
            file.flush()
            os.fsync(file.fileno())

    def places(self) -> dict[str, tuple[Path, int]]:
        """The file and offset of each finished part. A damaged line's work counts as not done."""
        places: dict[str, tuple[Path, int]] = {}
        for path in sorted(self.folder.glob("*.jsonl")):
            offset = 0
            with path.open("rb") as file:
                for line in file:
                    with contextlib.suppress(ValueError):
                        places |= dict.fromkeys(json.loads(line), (path, offset))
                    offset += len(line)
        return places

    def read(self, keys: Iterable[str]) -> Iterator[PartResult | None]:
        """None for a part that is not done."""
        places, last, results = self.places(), None, {}
        for key in keys:
            if (place := places.get(key)) and place != last:
                with place[0].open("rb") as file:
                    file.seek(place[1])
                    last, results = place, json.loads(file.readline())
            yield PartResult(**results[key]) if place else None

    def remove(self) -> None:
        """The folder goes too, unless it holds a file of someone else's."""
        with contextlib.suppress(OSError):
            ours = [self._settings, self.ledger.path, self.folder / "lock"]
            for path in [*self.folder.glob("*.jsonl"), *ours]:
                path.unlink(missing_ok=True)
            self.folder.rmdir()
