"""Record the stages that an adaptation has finished, and the time that it has spent."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asr.support.files import as_json, stored_json, write_output

FORMAT_VERSION = 1


class Journal:
    """After a kill, the clock goes on from the end of the last stage."""

    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.budget = path, 60 * minutes
        self.stages: dict[str, Any] = {}
        self._started = time.monotonic()
        if path.exists():
            with stored_json(path, FORMAT_VERSION) as stored:
                self.stages = dict(stored["stages"])
                self._started -= stored["seconds"]

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def once(self, stage: str, work: Callable[[], Any]) -> Any:
        """Return a stage's result as JSON has it, and do the work only if there is none yet."""
        if stage not in self.stages:
            self.stages[stage] = json.loads(as_json(work()))
            stored = {"version": FORMAT_VERSION, "seconds": self.spent, "stages": self.stages}
            write_output(self.path, as_json(stored))
        return self.stages[stage]

    def forget(self) -> None:
        self.stages, self._started = {}, time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = time.monotonic()
        try:
            yield
        finally:
            self._started += time.monotonic() - before
