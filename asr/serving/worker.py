"""Run the models for all requests, on one thread.

Short recordings that wait together share their batches. Work is started in the order of its
arrival, and gives way to more urgent work between two batches: a long recording to shorter ones,
and any recording to live speech.
"""

import bisect
import contextlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asr.inference.recognizer import Recognizer
from asr.inference.sources import WindowSource
from asr.support.errors import InputError
from asr.text.transcripts import Transcript

_LIVE, _SHORT = 0, 1  # The first two lanes. A lower lane is more urgent.
_LANE_SECONDS = (60, 600)  # The longest recordings of the lanes from _SHORT on, but for the last.
_GATHERING_SECONDS = 0.02  # Clients that were answered together come back at about the same time.


@dataclass(eq=False, kw_only=True)
class Job:
    finish: Callable[[Any], object]  # Takes the result or the exception, on the worker's thread.
    is_cancelled: bool = field(default=False, init=False)

    @property
    def lane(self) -> int:
        return _LIVE


@dataclass(eq=False)
class Call(Job):
    """A step of a live stream, or any other short use of a model."""

    function: Callable[[], Any]


@dataclass(eq=False)
class Transcription(Job):
    recognizer: Recognizer
    source: Callable[[], WindowSource]
    seconds: float
    hotwords: tuple[str, ...]
    on_words: Callable[[Transcript], object] | None = None  # Only a long recording calls it.

    @property
    def lane(self) -> int:
        return _SHORT + bisect.bisect_left(_LANE_SECONDS, self.seconds)

    def can_join(self, other: "Transcription") -> bool:
        is_alike = self.recognizer is other.recognizer and self.hotwords == other.hotwords
        return is_alike and self.lane == other.lane == _SHORT


class _Abandoned(Exception):
    """No client waits for the batch any more."""


class Worker:
    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer  # Any of the served ones, to look after the memory of all.
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._is_stopped = False
        self._num_expected = 0  # The requests of the last batch, and those that came meanwhile.

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed, contextlib.suppress(ValueError):
            job.is_cancelled = True
            self._waiting.remove(job)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self) -> None:
        """Do the jobs as they come, until `stop` is called."""
        with self._recognizer.dedicated():
            while self._wait():
                self._do_oldest()

    def _wait(self) -> bool:
        """Wait for a job, and briefly for others to share its batch. Return False if stopped."""

        def is_gathered() -> bool:
            has_other_work = any(job.lane != _SHORT for job in self._waiting)
            return has_other_work or len(self._waiting) >= self._num_expected

        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_stopped)
            self._changed.wait_for(is_gathered, _GATHERING_SECONDS)
            return not self._is_stopped

    def _do_oldest(self, before_lane: float = math.inf) -> None:
        """Take the oldest job of the lanes before this one, with the jobs that go with it."""
        with self._changed:
            jobs = [job for job in self._waiting if job.lane < before_lane]
            calls = [job for job in jobs if isinstance(job, Call)]
            batch: list[Transcription] = []
            if jobs and isinstance(first := jobs[0], Transcription):
                others = (job for job in jobs[1:] if isinstance(job, Transcription))
                calls, batch = [], [first, *filter(first.can_join, others)]
            taken: set[Job] = {*calls, *batch}
            self._waiting = [job for job in self._waiting if job not in taken]
        for call in calls:
            try:
                call.finish(call.function())
            except Exception as error:
                call.finish(error)
        if batch:
            self._transcribe(batch)
        self._recognizer.heartbeat()

    def _transcribe(self, batch: list[Transcription]) -> None:
        first, left = batch[0], batch.copy()

        def give_way() -> None:
            self._do_oldest(first.lane)
            if all(job.is_cancelled for job in left):
                raise _Abandoned

        try:
            outcomes = first.recognizer.transcribe_sources(
                [job.source() for job in batch],
                first.hotwords,
                heartbeat=give_way,
                on_words=None if first.lane == _SHORT else first.on_words,
            )
            for outcome in outcomes:
                if first.lane == _SHORT and len(left) == len(batch):
                    self._num_expected = len(batch) + len(self._waiting)
                left.pop(0).finish(outcome if isinstance(outcome, InputError) else outcome[0])
        except _Abandoned:
            pass
        except Exception as error:
            for job in left:  # One request's fault must not cost the others their answers.
                if len(batch) > 1:
                    self._transcribe([job])
                else:
                    job.finish(error)
