"""Feed a rank its batches, and apply `data.on_error` to those that could not be read."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace

import torch

from asr.config import DataConfig
from asr.data.batch import Batch
from asr.data.loader import PREFETCH, Updates, load_updates
from asr.engine import device
from asr.engine.group import Group
from asr.engine.system import System
from asr.errors import InputError
from asr.reporting.log import log_once


@contextlib.contextmanager
def feed(
    updates: Updates, config: DataConfig, group: Group, system: System, first: int = 0
) -> Iterator[Iterator[list[Batch]]]:
    """The micro-batches of each update from `first` on. The workers end with the block."""
    workers = config.num_workers
    if workers is None:
        workers = device.default_workers(group.device, group.cores)
    on_gpu = group.device.type == "cuda"
    # In bf16 a CPU generates code for each shape of a product, and keeps megabytes for it.
    updates = replace(updates, rounded=on_gpu or system.dtype == torch.bfloat16)
    if system.packs_ahead and (sys.platform == "linux" or not workers):  # Forked, not pickled.
        updates = replace(updates, pack=system.pack)
    if workers and not _fit_shared_memory(updates, workers, group.cluster.local_size):
        updates = replace(updates, through_pipes=True)

    def checked(batches: list[Batch]) -> list[Batch]:
        failed = [example for batch in batches for example in batch.failed]
        if failed and config.on_error == "stop":
            raise InputError(
                f"{failed[0].error}\nasr.check finds all such faults; data.on_error=skip goes on "
                "anyway."
            )
        return batches

    with contextlib.closing(load_updates(updates, first, workers, on_gpu)) as loader:
        yield map(checked, loader)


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
