"""Stop a job in which no rank gets on, and name the rank that the others wait for."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator

import torch.distributed as dist

from asr.distributed.cluster import Cluster
from asr.distributed.failure import Failure

_ADVICE = "Continue it with --restore; if a step can take that long, raise --timeout."


class Pulse:
    """Counts the points at which a rank may wait for others. All ranks pass the same ones."""

    def __init__(self) -> None:
        self.arrivals = 0

    def arrive(self) -> None:
        self.arrivals += 1


@contextlib.contextmanager
def watch(
    pulse: Pulse, store: dist.Store, cluster: Cluster, advice: str = _ADVICE
) -> Iterator[None]:
    done = threading.Event()
    pulse.arrive()
    store.set(f"pulse/{cluster.rank}", json.dumps([pulse.arrivals, 0]))
    thread = threading.Thread(
        target=_watch, args=(pulse, store, cluster, done, advice), daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        done.set()


def _watch(
    pulse: Pulse, store: dist.Store, cluster: Cluster, done: threading.Event, advice: str
) -> None:
    interval = min(cluster.timeout / 5, 1.0)
    beats = stalled = 0
    before: list[list[int]] = []
    seen = pulse.arrivals
    while not done.wait(interval):
        beats += 1
        # Beats are counted rather than seconds, so a job that was suspended whole carries on.
        stalled, seen = stalled + 1 if pulse.arrivals == seen else 0, pulse.arrivals
        try:
            store.set(f"pulse/{cluster.rank}", json.dumps([seen, beats]))
            if stalled * interval < cluster.timeout:
                before = []
                continue
            if before and stalled % 3:
                continue
            now = _read_pulses(store, cluster)
            if not before or [state[0] for state in now] != [state[0] for state in before]:
                before, stalled = now, stalled + -stalled % 3  # Look again in three beats.
                continue
            message = f"{_blame(before, now, cluster.timeout)} {advice}"
            Failure(message).report(store, cluster.has_launcher)
        except (RuntimeError, TimeoutError):
            if done.wait(interval):
                return
            message = f"rank {cluster.rank} gets no answer from the machine of rank 0."
            Failure(message).report(None, cluster.has_launcher)
        os._exit(1)


def _read_pulses(store: dist.Store, cluster: Cluster) -> list[list[int]]:
    """A frozen store never answers, and its client has no limit of its own on this wait."""
    answers: list[bytes] = []
    keys = [f"pulse/{rank}" for rank in range(cluster.size)]

    def ask() -> None:
        with contextlib.suppress(RuntimeError):
            answers.extend(store.multi_get(keys))

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(10)
    if not answers:
        raise TimeoutError
    return [json.loads(answer) for answer in answers]


def _blame(before: list[list[int]], now: list[list[int]], timeout: float) -> str:
    frozen = [rank for rank, (old, new) in enumerate(zip(before, now)) if old[1] == new[1]]
    fewest = min(arrivals for arrivals, _ in now)
    behind = frozen or [rank for rank, (arrivals, _) in enumerate(now) if arrivals == fewest]
    who = "all ranks" if len(behind) == len(now) else ", ".join(f"rank {r}" for r in behind)
    return f"{who} made no progress for {timeout:g} s, so the job stops."
