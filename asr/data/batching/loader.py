"""Load a rank's share of each update, ahead of time where there are workers."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from operator import mul
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from asr.data.batching.batch import Batch, Packed
from asr.data.batching.examples import Examples
from asr.data.batching.plan import Plan, share_out
from asr.data.batching.shapes import rounded_seconds
from asr.data.features.frontend import Frontend
from asr.support.errors import RunError
from asr.support.processes import STOP_SIGNALS, die_with_parent

PREFETCH = 2  # Updates that each worker loads ahead.
_DYING_SECONDS = 0.2  # A worker's pipes close a moment before it has ended.


class WorkerDied(RunError):
    """A loader worker is gone, and with it the batches that it held."""


@dataclass
class Updates(Dataset[list[Batch]]):
    """One rank's micro-batches for each update of an epoch."""

    examples: Examples
    frontend: Frontend
    plan: Plan
    seconds: ndarray
    epoch: int = 0
    rank: int = 0
    num_ranks: int = 1
    max_seconds: float | None = None
    accumulate: int = 1
    rounded: bool = False  # Whether batches are padded to one of a few shapes.
    pack: Callable[[Batch], Packed] | None = None
    through_pipes: bool = False  # Whether workers send inputs without shared memory.

    def __len__(self) -> int:
        return -(-len(self.plan) // self.accumulate)

    def __getitem__(self, update: int) -> list[Batch]:
        return self.packed([self._load(positions) for positions in self.positions(update)])

    def dummies(self, update: int) -> list[Batch]:
        """As many micro-batches as this update has, without an utterance."""
        return self.packed([self._load([]) for _ in self.positions(update)])

    def packed(self, batches: list[Batch]) -> list[Batch]:
        if self.pack:
            for batch in batches:
                batch.packed = self.pack(batch)
        return batches

    def positions(self, update: int) -> list[list[int]]:
        """The utterances of each micro-batch."""
        price = partial(rounded_seconds, self.frontend.step_seconds) if self.rounded else mul
        sharing = self.seconds, self.num_ranks, self.max_seconds, price
        numbers = range(len(self.plan))[update * self.accumulate :][: self.accumulate]
        return [
            positions for n in numbers for positions in share_out(self.plan[n], *sharing)[self.rank]
        ]

    def largest_share(self) -> tuple[int, float]:
        """About the most utterances, and the most padded audio, that a rank gets of a batch."""
        starts, ends = self.plan.bounds[self.plan.bounds[:, 0].argsort()].T
        # The spare place lets the last batch end, and every second result lies between batches.
        seconds = np.append(self.seconds[self.plan.places], 0)
        longest = np.maximum.reduceat(seconds, np.column_stack([starts, ends]).ravel())[::2]
        rows = -((starts - ends) // self.num_ranks)
        return int(rows.max()), float((rows * longest).max())

    def most_bytes(self) -> float:
        """About the most that one update's inputs take."""
        frontend, stage = self.frontend, self.examples.stage
        a_step = 4 * math.prod(frontend.row_shape(stage, frontend.step_frames(stage)))
        return a_step * self.accumulate * self.largest_share()[1] / frontend.step_seconds

    def _load(self, positions: list[int]) -> Batch:
        examples = [self.examples.load(position, self.epoch) for position in positions]
        batch = Batch(examples, self.frontend, self.examples.stage, self.rounded)
        if self.through_pipes:
            batch.inputs = batch.inputs.numpy()
        return batch


def load_updates(
    updates: Updates, first: int = 0, num_workers: int = 0, pin_memory: bool = False
) -> Generator[list[Batch], None, None]:
    """The updates from `first` on. Closing the generator ends the workers."""
    numbers = range(first, len(updates))
    if not num_workers and not pin_memory:
        yield from map(updates.__getitem__, numbers)
        return
    # A forked worker shares the mapped index, and starts in milliseconds.
    fork = multiprocessing.get_context("fork") if num_workers and sys.platform == "linux" else None
    loader = DataLoader(
        updates,
        batch_size=None,
        sampler=numbers,
        collate_fn=list,
        num_workers=num_workers,
        pin_memory=pin_memory,
        prefetch_factor=PREFETCH if num_workers else None,
        worker_init_fn=partial(_start_worker, os.getpid()),
        multiprocessing_context=fork,
        generator=torch.Generator(),
    )
    batches: Any = iter(loader)
    try:
        if num_workers:
            # PyTorch would raise for a dead worker wherever this process is, even in an update.
            signal_handling._remove_worker_pids(id(batches))
            batches._worker_pids_set = False
        for _ in numbers:
            yield _next_from_workers(batches) if num_workers else next(batches)
    finally:
        # A traceback would keep the iterator alive, and Python ends leftover workers with SIGTERM,
        # which ours ignore: it would wait for them for ever.
        if num_workers:
            batches._shutdown_workers()
            for worker in batches._workers:
                worker.kill()


def _next_from_workers(batches: Any) -> list[Batch]:
    def check_workers(*_: object) -> None:
        if dead := [worker for worker in batches._workers if not worker.is_alive()]:
            raise WorkerDied(
                f"A loader worker ended with status {dead[0].exitcode}. If it was killed, memory "
                "may have run out: lower data.num_workers."
            )

    # A worker that dies while it sends a batch would leave this process waiting for the rest.
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGCHLD, check_workers) if is_main else None
    try:
        check_workers()
        return next(batches)
    except (RuntimeError, OSError, EOFError):
        time.sleep(_DYING_SECONDS)
        check_workers()
        raise
    finally:
        if is_main:
            signal.signal(signal.SIGCHLD, previous)


def _start_worker(parent: int, _worker: int) -> None:
    die_with_parent(parent)
    # Terminals and schedulers signal every process, and the rank needs data to finish its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
