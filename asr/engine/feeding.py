"""Feed a rank its batches, and apply `data.on_error` to those that could not be read."""

import contextlib
from collections.abc import Iterator

from asr.config import DataConfig
from asr.data.batch import Batch
from asr.data.loader import Updates, load_updates
from asr.engine import device
from asr.engine.group import Group
from asr.errors import InputError


@contextlib.contextmanager
def feed(
    updates: Updates, config: DataConfig, group: Group, first: int = 0
) -> Iterator[Iterator[list[Batch]]]:
    """The micro-batches of each update from `first` on. The workers end with the block."""
    workers = config.num_workers
    if workers is None:
        workers = device.default_workers(group.device, group.cluster.local_size)

    def checked(batches: list[Batch]) -> list[Batch]:
        failed = [example for batch in batches for example in batch.failed]
        if failed and config.on_error == "stop":
            raise InputError(
                f"{failed[0].error}\nasr.check finds all such faults; data.on_error=skip goes on "
                "anyway."
            )
        return batches

    pinned = group.device.type == "cuda"
    with contextlib.closing(load_updates(updates, first, workers, pinned)) as loader:
        yield map(checked, loader)
