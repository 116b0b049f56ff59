"""Run work on threads: a function over a corpus, or generators that read ahead."""

import collections
import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from asr.support.progress import with_progress

Item = TypeVar("Item")
Result = TypeVar("Result")
_Sized = tuple[Generator[Item, None, None], float]  # A generator and its items' estimated size.

_CHUNK = 16
# A quota of time and its period, in the two versions of control groups.
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def available_cores() -> int:
    return max(int(min(len(allowed_cores()), core_quota())), 1)


def core_quota(control_groups: Path = Path("/sys/fs/cgroup")) -> float:
    """Return how many cores' time a container may use, though it sees all the machine's cores."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or its limit is "max".
            content = b" ".join((control_groups / name).read_bytes() for name in names)
            quota, period = map(int, content.split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], total: int, description: str
) -> Iterable[Result]:
    """Map a function over items on threads, keep their order, and show the progress.

    Threads are enough, since reading and decoding release the interpreter's lock.
    """
    results = _ordered_results(function, iter(items), min(available_cores(), 32))
    return with_progress(results, description, total)


def _ordered_results(
    function: Callable[[Item], Result], items: Iterator[Item], threads: int
) -> Iterator[Result]:
    pending: collections.deque[Future[list[Result]]] = collections.deque()
    ended = threading.Event()
    with ThreadPoolExecutor(threads) as pool, contextlib.ExitStack() as ending:
        ending.callback(ended.set)  # Ctrl-C then waits for one item a thread, not for the queue.
        while chunk := list(itertools.islice(items, _CHUNK)):
            until_ended = itertools.takewhile(lambda _: not ended.is_set(), chunk)
            pending.append(pool.submit(list, map(function, until_ended)))
            # A short queue bounds the memory, however large the corpus.
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


@dataclass
class _Source(Generic[Item]):
    generator: Generator[Item, None, None]
    estimate: float
    items: collections.deque[Item] = field(default_factory=collections.deque)
    size: float = 0.0  # The total size of `items`.
    is_done: bool = False
    error: BaseException | None = None


def read_ahead(
    generators: Iterable[_Sized[Item]],
    size_of: Callable[[Item], float],
    budget: float,
    num_threads: int,
) -> Generator[Item, None, None]:
    """Yield each generator's items in turn. Each comes with an estimate of their total size.

    Items of at most about twice `budget` wait in memory. `generators` itself is only advanced in
    the caller's thread. An exception in a generator is raised here, in its turn.
    """
    reader = _Reader(size_of, budget)
    # An executor would keep the interpreter from exiting while an unfinished iterator exists.
    for _ in range(num_threads):
        threading.Thread(target=reader.work, daemon=True).start()
    with contextlib.closing(reader):
        yield from reader.items(iter(generators))


class _Reader(Generic[Item]):
    def __init__(self, size_of: Callable[[Item], float], budget: float) -> None:
        self._size_of, self._budget = size_of, budget
        self._changed = threading.Condition()
        self._sources: collections.deque[_Source[Item]] = collections.deque()
        self._unstarted: collections.deque[_Source[Item]] = collections.deque()
        self._size = 0.0  # The total size of all waiting items.
        self._is_closed = False

    def items(self, generators: Iterator[_Sized[Item]]) -> Iterator[Item]:
        expected = 0.0  # The estimated size of the sources after the first.
        while True:
            while expected < self._budget and (pair := next(generators, None)):
                expected += pair[1] if self._sources else 0
                with self._changed:
                    self._sources.append(source := _Source(*pair))
                    self._unstarted.append(source)
                    self._changed.notify_all()
            if not self._sources:
                return
            yield from self._items_of(self._sources[0])
            with self._changed:
                self._sources.popleft()
                self._changed.notify_all()
            expected -= self._sources[0].estimate if self._sources else expected

    def _items_of(self, source: _Source[Item]) -> Iterator[Item]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: source.items or source.is_done)
                if not source.items:
                    break
                item = source.items.popleft()
                self._count(source, -self._size_of(item))
            yield item
        if source.error:
            raise source.error

    def work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unstarted or self._is_closed)
                if self._is_closed:
                    return
                source = self._unstarted.popleft()
            try:
                self._fill(source)
            except BaseException as error:
                source.error = error
            with self._changed:
                source.is_done = True
                self._changed.notify_all()

    def _fill(self, source: _Source[Item]) -> None:
        def has_room() -> bool:
            # The first source must never wait for room that later ones have taken.
            held = source.size if source is self._sources[0] else self._size
            return held < self._budget or self._is_closed

        with contextlib.closing(source.generator) as items:
            for item in items:
                with self._changed:
                    source.items.append(item)
                    self._count(source, self._size_of(item))
                    self._changed.wait_for(has_room)
                    if self._is_closed:
                        return

    def _count(self, source: _Source[Item], size: float) -> None:
        source.size += size
        self._size += size
        self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
