"""Feed a rank its batches, and tell a bad file from an outage of the storage."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from asr.config import DataConfig
from asr.data.audio import RETRY_SECONDS
from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.batching.loader import PREFETCH, Updates, WorkerDied, load_updates
from asr.distributed import device
from asr.distributed.group import Group
from asr.distributed.heap import Heap
from asr.support.errors import InputError, RunError
from asr.support.log import log_once
from asr.system.system import System

_SAMPLE = 100  # Utterances that are opened to see how far a failure reaches.

Fault = InputError | RunError


class DataFault(Exception):
    """All ranks have agreed that one of them cannot get its data. Nothing is half done."""

    def __init__(self, group: Group, own: Fault | None) -> None:
        """All ranks must make it together."""
        self.error = next(fault for fault in group.all_gather(own) if fault)


class Feeder(Iterator[list[Batch]]):
    """At a fault it gives dummies, so that its rank can still join the others and report it."""

    def __init__(
        self, updates: Updates, loader: Iterator[list[Batch]], first: int, on_error: str, heap: Heap
    ) -> None:
        self.fault: Fault | None = None
        self._updates, self._loader, self._on_error = updates, loader, on_error
        self._numbers, self._heap = iter(range(first, len(updates))), heap

    def __next__(self) -> list[Batch]:
        number = next(self._numbers)
        self._heap.trim_if_grown()
        try:
            return self._checked(next(self._loader), number)
        except (InputError, Outage, WorkerDied) as fault:
            self.fault = fault
            return self._updates.dummies(number)

    def _checked(self, batches: list[Batch], number: int) -> list[Batch]:
        outage = None
        for pause in RETRY_SECONDS:
            if _absent(batches):
                time.sleep(pause)
                batches = self._updates[number]
                outage = outage or (self._find_outage() if _absent(batches) else None)
        if outage and _absent(batches):
            raise outage
        failed = [example for batch in batches for example in batch.failed]
        if failed and self._on_error == "stop":
            raise InputError(
                f"{failed[0].error}\nasr.check finds all such faults; data.on_error=skip goes on "
                "anyway."
            )
        return batches

    def _find_outage(self) -> "Outage | None":
        examples = self._updates.examples
        sample = range(0, len(examples), len(examples) // _SAMPLE + 1)
        reasons = [reason for position in sample if (reason := examples.why_absent(position))]
        if not is_outage(len(reasons), len(sample)):
            return None
        return Outage(
            f"The audio has gone away: {len(reasons)} of {len(sample)} files that were there at "
            f"the start cannot be read now. For one, {reasons[0]}\nMake the audio available again."
        )


class Outage(RunError):
    """Too much audio is absent for a few bad files to be the cause."""


def is_outage(num_absent: int, total: int) -> bool:
    return num_absent > max(2, total / 50) or num_absent > total / 2


def _absent(batches: list[Batch]) -> list[Example]:
    return [example for batch in batches for example in batch.failed if example.is_absent]


@contextlib.contextmanager
def feed(
    updates: Updates, config: DataConfig, group: Group, system: System, first: int = 0
) -> Iterator[Feeder]:
    """The micro-batches of each update from `first` on. The workers end with the block."""
    workers = config.num_workers
    if workers is None:
        workers = device.default_workers(group.device, group.cores)
    on_gpu = group.device.type == "cuda"
    # In bf16 a CPU generates code for each shape of a product, and keeps megabytes for it.
    updates = replace(updates, rounded=on_gpu or system.dtype == torch.bfloat16, pack=system.pack)
    in_workers = replace(updates)
    if not (system.packs_ahead and sys.platform == "linux"):  # Elsewhere, workers are not forked.
        in_workers.pack = None
    if workers and not _fit_shared_memory(updates, workers, group.cluster.local_size):
        in_workers.through_pipes = True
    with contextlib.closing(load_updates(in_workers, first, workers, on_gpu)) as loader:
        packed = loader if in_workers.pack else map(updates.packed, loader)
        yield Feeder(updates, packed, first, config.on_error, group.heap)


def _fit_shared_memory(updates: Updates, workers: int, local_size: int) -> bool:
    """Whether the batches in flight leave half of /dev/shm, which NCCL uses too."""
    if sys.platform != "linux":
        return True
    needed = 2 * local_size * (workers * PREFETCH + 2) * updates.most_bytes()
    if (free := shutil.disk_usage("/dev/shm").free) < needed:
        log_once(
            "/dev/shm is too small for the loader's batches, so they travel through pipes, which "
            "is slower. In Docker, raise --shm-size or pass --ipc=host."
        )
    return free >= needed
