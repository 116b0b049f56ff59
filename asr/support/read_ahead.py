"""Run generators on threads, ahead of the caller that takes their items in order."""

import collections
import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")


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
