"""Load a rank's share of each update, ahead of time where there are workers."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from torch.utils.data import DataLoader, Dataset

from asr.config import Config
from asr.data.batch import Batch
from asr.data.dataset import Data
from asr.data.examples import Examples
from asr.data.features import Frontend
from asr.data.plan import Plan, plan_epoch, share_out
from asr.processes import STOP_SIGNALS, die_with_parent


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
    accumulate: int = 1
    max_seconds: float | None = None

    def __len__(self) -> int:
        return -(-len(self.plan) // self.accumulate)

    def __getitem__(self, update: int) -> list[Batch]:
        batches = []
        for number in range(len(self.plan))[update * self.accumulate :][: self.accumulate]:
            shares = share_out(self.plan[number], self.seconds, self.num_ranks, self.max_seconds)
            for positions in shares[self.rank]:
                examples = [self.examples.load(position, self.epoch) for position in positions]
                batches.append(Batch(examples, self.frontend))
        return batches


def plan_updates(
    data: Data, config: Config, epoch: int, rank: int = 0, num_ranks: int = 1
) -> Updates:
    """The updates of a training epoch."""
    optim, overfit = config.optim, config.debug.overfit
    examples, epoch = data.examples("train", training=not overfit), 0 if overfit else epoch
    seconds = examples.seconds(epoch)
    plan = plan_epoch(
        seconds, optim.batch_size, optim.batch_seconds, data.seed, epoch, examples.shards,
        examples.weights,
    )  # fmt: skip
    return Updates(
        examples, data.frontend, plan.first(overfit), seconds, epoch, rank, num_ranks,
        optim.accumulate, optim.max_seconds_per_rank,
    )  # fmt: skip


def plan_evaluation(
    data: Data, config: Config, split: str, limit: int | None, rank: int = 0, num_ranks: int = 1
) -> Updates:
    """A split's batches, or `limit` of them. The seed has no say, so that all runs compare."""
    optim, size, examples = config.optim, config.evaluation.batch_size, data.examples(split)
    seconds = examples.seconds(0)
    limits = (size, None) if size else (optim.batch_size, optim.batch_seconds)
    plan = plan_epoch(seconds, *limits, seed=0, epoch=0, shards=examples.shards).first(limit)
    return Updates(
        examples, data.frontend, plan, seconds, rank=rank, num_ranks=num_ranks,
        max_seconds=optim.max_seconds_per_rank,
    )  # fmt: skip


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
        prefetch_factor=4 if num_workers else None,
        worker_init_fn=partial(_start_worker, os.getpid()),
        multiprocessing_context=fork,
        generator=torch.Generator(),
    )
    batches: Any = iter(loader)
    try:
        yield from batches
    finally:
        # A traceback would keep the iterator alive, and Python ends leftover workers with SIGTERM,
        # which ours ignore: it would wait for them for ever.
        if num_workers:
            batches._shutdown_workers()
            for worker in batches._workers:
                worker.kill()


def _start_worker(parent: int, _worker: int) -> None:
    die_with_parent(parent)
    # Terminals and schedulers signal every process, and the rank needs data to finish its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
