"""Feed a rank its batches, and tell a bad file from an outage of the storage."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch

from asr.config import DataConfig
from asr.data.audio import RETRY_SECONDS
from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example, Examples
from asr.data.batching.loader import Loader, Turn, turns_of
from asr.data.batching.updates import Updates
from asr.data.batching.worker import FORKS, WorkerDied
from asr.distributed import device
from asr.distributed.group import Group
from asr.distributed.heap import Heap
from asr.support.errors import InputError, RunError
from asr.system.system import System

_SAMPLE = 100  # Utterances that are opened to see how far a failure reaches.

Fault = InputError | RunError
Loaded = TypeVar("Loaded")


class DataFault(Exception):
    """All ranks have agreed that one of them cannot get its data. Nothing is half done."""

    def __init__(self, group: Group, own: Fault | None) -> None:
        """All ranks must make it together."""
        self.error = next(fault for fault in group.all_gather(own) if fault)


class Feeder(Iterator[list[Batch]]):
    """At a fault it gives dummies, so that its rank can still join the others and report it."""

    def __init__(
        self, turns: Iterator[Turn], loaded: Iterator[list[Batch]], on_error: str, heap: Heap
    ) -> None:
        self.fault: Fault | None = None
        self._turns, self._loaded, self._on_error, self._heap = turns, loaded, on_error, heap

    def __next__(self) -> list[Batch]:
        updates, number = next(self._turns)
        self._heap.trim_if_grown()
        try:
            return self._checked(updates.packed(next(self._loaded)), updates, number)
        except (InputError, Outage, WorkerDied) as fault:
            self.fault = fault
            return updates.dummies(number)

    def _checked(self, batches: list[Batch], updates: Updates, number: int) -> list[Batch]:
        def failures_of(batches: list[Batch]) -> list[Example]:
            return [example for batch in batches for example in batch.failed]

        reload = functools.partial(updates.__getitem__, number)
        return checked(batches, reload, failures_of, updates.examples, self._on_error)


def checked(
    loaded: Loaded,
    reload: Callable[[], Loaded],
    failures_of: Callable[[Loaded], list[Example]],
    examples: Examples,
    on_error: str,
) -> Loaded:
    """Load again while audio is absent. Raise for an outage, or for a bad file unless skipping."""

    def is_absent() -> bool:
        return any(example.is_absent for example in failures_of(loaded))

    outage = None
    for pause in RETRY_SECONDS:
        if is_absent():
            time.sleep(pause)
            loaded = reload()
            outage = outage or (_find_outage(examples) if is_absent() else None)
    if outage and is_absent():
        raise outage
    if (failures := failures_of(loaded)) and on_error == "stop":
        raise InputError(
            f"{failures[0].error}\nasr.check finds all such faults; data.on_error=skip goes on "
            "anyway."
        )
    return loaded


class Outage(RunError):
    """Too much audio is absent for a few bad files to be the cause."""


def _find_outage(examples: Examples) -> Outage | None:
    sample = range(0, len(examples), len(examples) // _SAMPLE + 1)
    reasons = [reason for position in sample if (reason := examples.why_absent(position))]
    if not is_outage(len(reasons), len(sample)):
        return None
    return Outage(
        f"The audio has gone away: {len(reasons)} of {len(sample)} files that were there at "
        f"the start cannot be read now. For one, {reasons[0]}\nMake the audio available again."
    )


def is_outage(num_absent: int, total: int) -> bool:
    return num_absent > max(2, total / 50) or num_absent > total / 2


@contextlib.contextmanager
def feed(
    epochs: Iterable[Updates], system: System, config: DataConfig, group: Group, first: int = 0
) -> Iterator[Feeder]:
    """The training micro-batches of these epochs, from update `first` of the first on."""
    rounded = device.pads_to_few_shapes(group.device, system.dtype)
    # Criteria compute in float32, where a CPU gains nothing from few shapes.
    rounds_targets = device.pads_to_few_shapes(group.device, torch.float32)
    pack = functools.partial(system.pack, rounded=rounds_targets)
    epochs = (replace(updates, rounded=rounded, pack=pack) for updates in epochs)
    start = next(epochs)
    turns, to_load = itertools.tee(turns_of(itertools.chain([start], epochs), first))
    # A worker that is not forked cannot take the system along.
    in_workers = start if system.packs_ahead and FORKS else replace(start, pack=None)
    if (workers := config.num_workers) is None:
        workers = min(device.default_workers(group.device, group.cores), len(start))
    with (
        contextlib.closing(Loader(in_workers, workers, group.device)) as loader,
        contextlib.closing(loader.load(to_load)) as loaded,
    ):
        yield Feeder(turns, loaded, config.on_error, group.heap)
