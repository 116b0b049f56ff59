"""Score a system on a split, over all ranks."""

from collections.abc import Callable
from typing import Any

import torch

from asr.config import Config
from asr.data.batching.batch import Batch
from asr.data.batching.loader import Updates, plan_evaluation, plan_updates
from asr.data.cache import digest
from asr.data.dataset import Data
from asr.distributed.device import HostCopy
from asr.distributed.group import Group
from asr.distributed.signals import Stopped, StopRequest
from asr.evaluation.meters import Meter, Tally
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_plugin
from asr.support.log import log
from asr.system.feeding import DataFault, feed
from asr.system.system import Output, System
from asr.text.counts import Counts
from asr.training.step import explaining_memory
from asr.training.timers import Timers

Scores = dict[str, Any]
Metric = Callable[[list[str], list[str]], float]


def load_metrics(config: Config) -> dict[str, Metric]:
    metrics = {}
    for name, reference in config.evaluation.metrics.items():
        key = f"evaluation.metrics.{name}"
        found = import_plugin(reference, key)
        metrics[name] = found() if isinstance(found, type) else found
        if not callable(metrics[name]):
            raise InputError(f"{key}: {reference} must be callable with references and hypotheses.")
        if name in Counts().summary():
            raise InputError(f"{key} has the name of a built-in count. Rename it.")
    return metrics


class Scorer:
    def __init__(self, config: Config, data: Data, group: Group, stop: StopRequest) -> None:
        self.config, self.data, self.group, self.stop = config, data, group, stop
        self.metrics = load_metrics(config)

    def validate(self, system: System) -> tuple[dict[str, Tally], dict[str, Scores]]:
        config, group = self.config, self.group
        if config.debug.overfit:
            updates = plan_updates(self.data, config, 0, group.rank, group.size)
            tallies = {"train": self._tally(system, updates)}
        else:
            names, limit = config.evaluation.validation_sets, config.evaluation.max_batches
            tallies = {name: self.score(system, name, limit) for name in names}
        return tallies, {name: self.summary(tally) for name, tally in tallies.items()}

    def criteria(self, tallies: dict[str, Tally]) -> list[Any]:
        """All that a validation's monitored score depends on, but for the weights."""
        keys, (split, tally) = self.config.evaluation, next(iter(tallies.items()))
        fingerprint = None
        if self.group.rank == 0:  # Another machine's copy of a file may have another time.
            examples = self.data.examples(split)
            utterances = [
                ascii((row.reference, examples.audio_state(row.position)))
                for row in tally.transcripts
            ]
            unreadable = [error.partition(": ")[0] for error in tally.unreadable]  # Their origins.
            fingerprint = digest(sorted(utterances), sorted(unreadable))
        metric = keys.metrics.get(keys.monitor)
        return [keys.monitor, keys.direction, metric, self.group.broadcast(fingerprint)]

    def score(
        self,
        system: System,
        split: str,
        limit: int | None = None,
        on_batch: Callable[[Batch, Output], None] | None = None,
    ) -> Tally:
        """Every utterance is scored once, on one rank. All ranks get the counts."""
        group = self.group
        updates = plan_evaluation(self.data, self.config, split, limit, group.rank, group.size)
        return self._tally(system, updates, on_batch)

    def summary(self, tally: Tally) -> Scores:
        """The counts and rates, with the user's metrics as rank 0 finds them."""
        own: Scores = {}
        if self.group.rank == 0:
            texts = (
                [t.reference for t in tally.transcripts],
                [t.hypothesis for t in tally.transcripts],
            )
            own = {name: float(metric(*map(list, texts))) for name, metric in self.metrics.items()}
        return tally.counts.summary() | self.group.broadcast(own)

    @torch.no_grad()
    def _tally(
        self,
        system: System,
        updates: Updates,
        on_batch: Callable[[Batch, Output], None] | None = None,
    ) -> Tally:
        group, stop = self.group, self.stop
        meter = Meter(system, self.data.hypothesis, training=False)
        system.eval()
        with feed(updates, self.config.data, group, system) as loader:
            for batches in loader:
                votes = group.start_sum([loader.fault is not None, *stop.votes()])
                for batch in batches:
                    group.pulse.arrive()
                    with explaining_memory(batch):
                        output = system(batch, Timers(group.device))
                    meter.add(batch, HostCopy(output[:3]))
                    if on_batch:
                        on_batch(batch, output)
                num_faults, *stop_votes = votes()
                if num_faults:
                    raise DataFault(group, loader.fault)
                if number := stop.agreed(stop_votes):
                    raise Stopped(number)
        system.train()
        tally = sum(group.all_gather(meter.take()), Tally())
        tally.transcripts.sort()
        return tally


def log_omissions(tally: Tally, split: str) -> None:
    if tally.too_long:
        log.warning(
            "%d %s targets are too long for their frames, so they count in CER and WER but not in "
            "the loss: %s.", len(tally.too_long), split, shortlist(sorted(tally.too_long), 20),
        )  # fmt: skip
    for error in sorted(tally.unreadable):
        log.warning("Scored as all wrong in the %s split: %s", split, error)
