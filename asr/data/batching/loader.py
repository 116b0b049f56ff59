"""Load a rank's updates in order, ahead of time where there are workers."""

import collections
import itertools
import queue
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from asr.data.audio.parquet import RowGroups
from asr.data.batching.batch import Batch
from asr.data.batching.updates import Request, Updates
from asr.data.batching.worker import Worker

_SPARE_UPDATES = 2  # Loaded ahead, beside one for each worker.

Turn = tuple[Updates, int]  # An epoch's updates, and the number of one of them.


def turns_of(epochs: Iterable[Updates], first: int = 0) -> Iterator[Turn]:
    """Each update of these epochs, starting at update `first` of the first epoch."""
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
        self._workers = [Worker(updates) for _ in range(num_workers)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        # A thread that pins memory would otherwise open a context on GPU 0.
        start = torch.cuda.set_device if self._pins else lambda _: None
        self._receivers = ThreadPoolExecutor(max(num_workers, 1), "loader", start, (device,))
        self._reader = ThreadPoolExecutor(1, "reader")

    def load(self, turns: Iterable[Turn]) -> Generator[list[Batch], None, None]:
        """The micro-batches of each turn. Closing the generator drops what was loaded ahead."""
        row_groups, turns = RowGroups(), iter(turns)
        if not self._workers:
            for updates, number in turns:
                batches = updates.load(updates.request(number, row_groups))
                yield [batch.pin_memory() for batch in batches] if self._pins else batches
            return
        ahead: collections.deque[tuple[Future[Request], Future[list[Batch]]]] = collections.deque()
        try:
            while True:
                room = len(self._workers) + _SPARE_UPDATES - len(ahead)
                for updates, number in itertools.islice(turns, room):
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
