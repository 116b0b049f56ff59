"""Feed a rank its batches, and tell a bad file from an outage of the storage."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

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
        outage = None
        for pause in RETRY_SECONDS:
            if _absent(batches):
                time.sleep(pause)
                batches = updates[number]
                outage = outage or (_find_outage(updates.examples) if _absent(batches) else None)
        if outage and _absent(batches):
            raise outage
        failed = [example for batch in batches for example in batch.failed]
        if failed and self._on_error == "stop":
            raise InputError(
                f"{failed[0].error}\nasr.check finds all such faults; data.on_error=skip goes on "
                "anyway."
            )
        return batches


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


def _absent(batches: list[Batch]) -> list[Example]:
    return [example for batch in batches for example in batch.failed if example.is_absent]


class Feeding:
    """A rank's loaders, one for each split. Their workers live until the rank's job ends."""

    def __init__(self, config: DataConfig, group: Group) -> None:
        self._config, self._group = config, group
        self._loaders: dict[tuple[Examples, bool], Loader] = {}

    @contextlib.contextmanager
    def feed(
        self, epochs: Iterable[Updates], system: System, first: int = 0, training: bool = False
    ) -> Iterator[Feeder]:
        """The micro-batches of these epochs of one split, from update `first` of the first on."""
        rounded = device.pads_to_few_shapes(self._group.device, system.dtype)
        # Criteria compute in float32, where a CPU gains nothing from few shapes.
        rounds_targets = training and device.pads_to_few_shapes(self._group.device, torch.float32)
        pack = functools.partial(system.pack, rounded=rounds_targets)
        epochs = (replace(updates, rounded=rounded, pack=pack) for updates in epochs)
        start = next(epochs)
        turns, to_load = itertools.tee(turns_of(itertools.chain([start], epochs), first))
        # A worker that is not forked cannot take the system along.
        in_workers = start if system.packs_ahead and FORKS else replace(start, pack=None)
        with contextlib.closing(self._loader(in_workers, training).load(to_load)) as loaded:
            yield Feeder(turns, loaded, self._config.on_error, self._group.heap)

    def _loader(self, updates: Updates, training: bool) -> Loader:
        group, key = self._group, (updates.examples, training)
        if key not in self._loaders:
            workers = self._config.num_workers
            if workers is None:
                workers = min(device.default_workers(group.device, group.cores), len(updates))
            self._loaders[key] = Loader(updates, workers, group.device)
            group.at_end.callback(self._loaders[key].close)
        return self._loaders[key]
