"""Tie child processes to their parent's life, let one outlast it, and stop at a safe point."""

import ctypes
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from asr.support.errors import RunError

Item = TypeVar("Item")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_PR_SET_PDEATHSIG = 1


def stopping_between(items: Iterable[Item]) -> Iterator[Item]:
    """Yield items. SIGINT or SIGTERM exits while waiting for one, never while one is in use."""
    pending, is_waiting = 0, True

    def stop(number: int, _frame: object) -> None:
        nonlocal pending
        pending = number
        if is_waiting:
            sys.exit(128 + number)

    before = {number: signal.signal(number, stop) for number in STOP_SIGNALS[:2]}
    try:
        for item in items:
            is_waiting = False
            yield item
            is_waiting = True
            if pending:
                stop(pending, None)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends, however that happens. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It ended before the request.
        os._exit(1)


def run_detached(function: Callable[[], None]) -> None:
    """Call `function` in a forked process that finishes even if this process group is killed."""
    read_end, write_end = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # It warns of threads that the child ignores.
        child = os.fork()
    if not child:
        try:
            os.setsid()
            function()
        except BaseException as error:
            os.write(write_end, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        raised = pipe.read()
    status = os.waitpid(child, 0)[1]
    if raised:
        raise pickle.loads(raised)
    if status:
        raise RunError("The process that wrote the checkpoint was killed. Continue with --restore.")
