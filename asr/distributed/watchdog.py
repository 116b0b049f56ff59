"""Report the first failure of a job's ranks once, and stop a job in which none makes progress."""

import contextlib
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from asr.distributed.cluster import Cluster
from asr.support.errors import InputError, RunError, explain_path

_KEY = "failure"
_LOST_CONTACT = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
_ADVICE = "Continue it with --restore; if a step can take that long, raise --timeout."


class Failure(NamedTuple):
    message: str
    status: int = 1
    secondary: bool = False  # It is only the effect of another rank's death.

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), 2)
        if isinstance(error, OSError) and error.filename is not None:
            return cls(explain_path(error), 2)
        if isinstance(error, RunError):
            return cls(f"rank {rank}: {error}")
        if isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_CONTACT):
            return cls(f"rank {rank} lost contact with another rank: {error}", secondary=True)
        return cls(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    @classmethod
    def first(cls, store: dist.Store) -> "Failure | None":
        return cls(*json.loads(store.get(_KEY))[:3]) if store.check([_KEY]) else None

    def report(self, store: dist.Store | None, has_launcher: bool) -> None:
        """Store the first failure for our launcher to print. Without a launcher, print it here."""
        try:
            entry = json.dumps([*self, os.urandom(4).hex()])  # Ranks may fail with the same words.
            is_first = store is None or store.compare_set(_KEY, "", entry).decode() == entry
        except RuntimeError:  # The store went with the process that held it.
            is_first = not self.secondary
        if is_first and not has_launcher:
            print(f"error: {self.message}", file=sys.stderr, flush=True)

    def as_error(self) -> Exception:
        return InputError(self.message) if self.status == 2 else RunError(self.message)


@contextlib.contextmanager
def watch(
    arrivals: Callable[[], int], store: dist.Store, cluster: Cluster, advice: str = _ADVICE
) -> Iterator[None]:
    """End the process if no rank's count of `arrivals` grows for `cluster.timeout` seconds."""
    done, key = threading.Event(), f"heartbeat/{cluster.rank}"
    interval = min(cluster.timeout / 5, 1.0)

    def beat() -> None:
        beats = stalled = 0
        before: list[list[int]] = []
        seen = arrivals()
        while not done.wait(interval):
            beats += 1
            # Beats are counted rather than seconds, so a job that was suspended whole carries on.
            stalled, seen = stalled + 1 if arrivals() == seen else 0, arrivals()
            try:
                store.set(key, json.dumps([seen, beats]))
                if stalled * interval < cluster.timeout:
                    before = []
                    continue
                if before and stalled % 3:
                    continue
                now = _read_heartbeats(store, cluster)
                if not before or [state[0] for state in now] != [state[0] for state in before]:
                    before, stalled = now, stalled + -stalled % 3  # Look again in three beats.
                    continue
                message = f"{_name_stalled_ranks(before, now, cluster.timeout)} {advice}"
                Failure(message).report(store, cluster.has_launcher)
            except (RuntimeError, TimeoutError):
                if done.wait(interval):
                    return
                message = f"rank {cluster.rank} gets no answer from the machine of rank 0."
                Failure(message).report(None, cluster.has_launcher)
            os._exit(1)

    store.set(key, json.dumps([arrivals(), 0]))
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _read_heartbeats(store: dist.Store, cluster: Cluster) -> list[list[int]]:
    """Read all ranks' heartbeats on a thread, since the client of a frozen store waits for ever."""
    answers: list[bytes] = []
    keys = [f"heartbeat/{rank}" for rank in range(cluster.size)]

    def ask() -> None:
        with contextlib.suppress(RuntimeError):
            answers.extend(store.multi_get(keys))

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(10)
    if not answers:
        raise TimeoutError
    return [json.loads(answer) for answer in answers]


def _name_stalled_ranks(before: list[list[int]], now: list[list[int]], timeout: float) -> str:
    frozen = [rank for rank, (old, new) in enumerate(zip(before, now)) if old[1] == new[1]]
    fewest = min(arrivals for arrivals, _ in now)
    behind = frozen or [rank for rank, (arrivals, _) in enumerate(now) if arrivals == fewest]
    who = "all ranks" if len(behind) == len(now) else ", ".join(f"rank {r}" for r in behind)
    return f"{who} made no progress for {timeout:g} s, so the job stops."
