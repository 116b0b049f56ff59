"""Load a rank's updates in order, in worker processes, and tell a bad file from an outage."""

import collections
import functools
import itertools
import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from asr.data.audio import RETRY_SECONDS
from asr.data.audio.parquet import RowGroups
from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example, Examples
from asr.data.batching.updates import Request, Updates
from asr.data.batching.worker import Worker, WorkerDied
from asr.support.errors import InputError, RunError

_SPARE_UPDATES = 2  # The updates that are loaded ahead, beyond one for each worker.
_SAMPLE_SIZE = 100  # The utterances that are opened to see how much of the audio is absent.

UpdateRef = tuple[Updates, int]  # An epoch's updates, and the number of one of them.
Loaded = TypeVar("Loaded")
Fault = InputError | RunError


def update_refs(epochs: Iterable[Updates], first: int = 0) -> Iterator[UpdateRef]:
    """Yield each update of these epochs, starting at update `first` of the first epoch."""
    for updates in epochs:
        yield from ((updates, number) for number in range(first, len(updates)))
        first = 0


class Loader:
    """Loads any epoch of one split, with workers that start once and live until `close`.

    A thread of the rank waits on each worker, and receives its batches straight into the memory
    from which `device` will copy them. Nothing passes through /dev/shm.
    """

    def __init__(self, updates: Updates, num_workers: int, device: torch.device) -> None:
        self._pins = device.type == "cuda"
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        # A thread that pins memory would otherwise open a context on GPU 0.
        start = torch.cuda.set_device if self._pins else lambda _: None
        self._receivers = ThreadPoolExecutor(max(num_workers, 1), "loader", start, (device,))
        self._reader = ThreadPoolExecutor(1, "reader")
        try:
            for _ in range(num_workers):
                self._workers.append(worker := Worker(updates))
                self._idle.put(worker)
        except BaseException:
            self.close()  # Workers ignore SIGTERM, so Python would wait for them forever at exit.
            raise

    def load(self, refs: Iterable[UpdateRef]) -> Generator[list[Batch], None, None]:
        """Yield each update's micro-batches. Closing the generator drops those loaded ahead."""
        row_groups, refs = RowGroups(), iter(refs)
        if not self._workers:
            for updates, number in refs:
                batches = updates.load(updates.request(number, row_groups))
                yield [batch.pin_memory() for batch in batches] if self._pins else batches
            return
        ahead: collections.deque[tuple[Future[Request], Future[list[Batch]]]] = collections.deque()
        try:
            while True:
                room = len(self._workers) + _SPARE_UPDATES - len(ahead)
                for updates, number in itertools.islice(refs, room):
                    request = self._reader.submit(updates.request, number, row_groups)
                    ahead.append((request, self._receivers.submit(self._fetch, request)))
                if not ahead:
                    return
                yield ahead.popleft()[1].result()
        finally:
            for request, loading in ahead:
                loading.cancel()
                request.cancel()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for threads in (self._reader, self._receivers):
            threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _fetch(self, request: Future[Request]) -> list[Batch]:
        worker = self._idle.get()
        try:
            return worker.load(request.result(), self._pins)
        finally:
            self._idle.put(worker)


class Feeder(Iterator[list[Batch]]):
    """Yields each update's batches, or dummies at a fault, so that the rank can still report it."""

    def __init__(
        self, refs: Iterator[UpdateRef], loaded: Iterator[list[Batch]], on_error: str
    ) -> None:
        self.fault: Fault | None = None
        self._refs, self._loaded, self._on_error = refs, loaded, on_error

    def __next__(self) -> list[Batch]:
        def failures_of(batches: list[Batch]) -> list[Example]:
            return [example for batch in batches for example in batch.failed]

        updates, number = next(self._refs)
        reload = functools.partial(updates.__getitem__, number)
        try:
            batches = updates.packed(next(self._loaded))
            return checked(batches, reload, failures_of, updates.examples, self._on_error)
        except (InputError, Outage, WorkerDied) as fault:
            self.fault = fault
            return updates.dummies(number)


def checked(
    loaded: Loaded,
    reload: Callable[[], Loaded],
    failures_of: Callable[[Loaded], list[Example]],
    examples: Examples,
    on_error: str,
) -> Loaded:
    """Load again while audio is absent. Raise for an outage, or for a bad file unless skipping."""

    def is_absent() -> bool:
        return any(example.is_absent for example in failures_of(loaded))

    outage = None
    for pause in RETRY_SECONDS:
        if is_absent():
            time.sleep(pause)
            loaded = reload()
            outage = outage or (_find_outage(examples) if is_absent() else None)
    if outage and is_absent():
        raise outage
    if (failures := failures_of(loaded)) and on_error == "stop":
        raise InputError(
            f"{failures[0].error}\nasr.check finds all such faults; data.on_error=skip goes on "
            "anyway."
        )
    return loaded


class Outage(RunError):
    """Too much audio is absent for a few bad files to be the cause."""


def _find_outage(examples: Examples) -> Outage | None:
    sample = range(0, len(examples), len(examples) // _SAMPLE_SIZE + 1)
    reasons = [reason for position in sample if (reason := examples.why_absent(position))]
    if not is_outage(len(reasons), len(sample)):
        return None
    return Outage(
        f"The audio has gone away: {len(reasons)} of {len(sample)} files that were there at "
        f"the start cannot be read now. For one, {reasons[0]}\nMake the audio available again."
    )


def is_outage(num_absent: int, total: int) -> bool:
    return num_absent > max(2, total / 50) or num_absent > total / 2
