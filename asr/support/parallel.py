"""Run a function over a corpus on all cores."""

import collections
import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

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
