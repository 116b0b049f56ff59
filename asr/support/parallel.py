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
    """The cores' worth of time that a container may use, though it sees all the machine's cores."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or its limit is "max".
            words = [
                word for name in names for word in (control_groups / name).read_bytes().split()
            ]
            quota, period = map(int, words)
            return quota / period if quota > 0 else math.inf
    return math.inf


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], total: int, description: str
) -> Iterable[Result]:
    """The results in order, with their progress shown.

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
            wanted = itertools.takewhile(lambda _: not ended.is_set(), chunk)
            pending.append(pool.submit(list, map(function, wanted)))
            # A short queue bounds the memory, however large the corpus.
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


@dataclass
class _Task(Generic[Item]):
    generator: Generator[Item, None, None]
    estimate: float
    items: collections.deque[Item] = field(default_factory=collections.deque)
    size: float = 0.0  # Of those items.
    is_done: bool = False
    error: BaseException | None = None


def read_ahead(
    generators: Iterable[tuple[Generator[Item, None, None], float]],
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
    threads = [threading.Thread(target=reader.work, daemon=True) for _ in range(num_threads)]
    for thread in threads:
        thread.start()
    try:
        yield from reader.items(iter(generators))
    finally:
        reader.close()


class _Reader(Generic[Item]):
    def __init__(self, size_of: Callable[[Item], float], budget: float) -> None:
        self._size_of, self._budget = size_of, budget
        self._changed = threading.Condition()
        self._tasks: collections.deque[_Task[Item]] = collections.deque()
        self._unstarted: collections.deque[_Task[Item]] = collections.deque()
        self._size = 0.0  # Of all waiting items.
        self._is_closed = False

    def items(
        self, generators: Iterator[tuple[Generator[Item, None, None], float]]
    ) -> Iterator[Item]:
        expected = 0.0  # Of the tasks behind the first.
        while True:
            while expected < self._budget and (pair := next(generators, None)):
                expected += pair[1] if self._tasks else 0
                with self._changed:
                    self._tasks.append(task := _Task(*pair))
                    self._unstarted.append(task)
                    self._changed.notify_all()
            if not self._tasks:
                return
            yield from self._items_of(self._tasks[0])
            with self._changed:
                self._tasks.popleft()
                self._changed.notify_all()
            expected -= self._tasks[0].estimate if self._tasks else expected

    def _items_of(self, task: _Task[Item]) -> Iterator[Item]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: task.items or task.is_done)
                if not task.items:
                    break
                item = task.items.popleft()
                self._count(task, -self._size_of(item))
            yield item
        if task.error:
            raise task.error

    def work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unstarted or self._is_closed)
                if self._is_closed:
                    return
                task = self._unstarted.popleft()
            try:
                self._fill(task)
            except BaseException as error:
                task.error = error
            with self._changed:
                task.is_done = True
                self._changed.notify_all()

    def _fill(self, task: _Task[Item]) -> None:
        def has_room() -> bool:
            # The first task must never wait for room that later ones have taken.
            held = task.size if task is self._tasks[0] else self._size
            return held < self._budget or self._is_closed

        with contextlib.closing(task.generator) as items:
            for item in items:
                with self._changed:
                    task.items.append(item)
                    self._count(task, self._size_of(item))
                    self._changed.wait_for(has_room)
                    if self._is_closed:
                        return

    def _count(self, task: _Task[Item], size: float) -> None:
        task.size += size
        self._size += size
        self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
