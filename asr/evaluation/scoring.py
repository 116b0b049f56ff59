"""Score a system on a split, over all ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from asr.config import Config
from asr.data.batching.batch import Batch
from asr.data.batching.updates import Updates
from asr.data.corpus.splits import label
from asr.data.dataset import Data
from asr.data.epochs import plan_evaluation, plan_updates
from asr.data.hashing import digest
from asr.decoding.decoder import Decoder
from asr.distributed.group import Group
from asr.distributed.memory import explaining_memory
from asr.distributed.signals import StopRequest
from asr.evaluation.meters import Meter, Tally, copy_for_meter
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_plugin
from asr.support.log import log
from asr.support.progress import with_progress
from asr.system.feeding import DataFault, Feeding
from asr.system.system import Output, System
from asr.text.counts import ErrorCounts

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
        if name in ErrorCounts().summary():
            raise InputError(f"{key} has the name of a built-in count. Rename it.")
    return metrics


class Scorer:
    def __init__(self, config: Config, data: Data, group: Group, stop: StopRequest) -> None:
        self.config, self.data, self.group, self.stop = config, data, group, stop
        self.metrics = load_metrics(config)
        self._feeding = Feeding(config.data, group)

    def validate(self, system: System) -> tuple[dict[str, Tally], dict[str, Scores]]:
        config, group = self.config, self.group
        if config.debug.overfit:
            updates = plan_updates(self.data, config, 0, group.rank, group.size)
            tallies = {"train": self.score(system, updates)}
        else:
            names, limit = config.evaluation.validation_sets, config.evaluation.max_batches
            tallies = {name: self.score(system, self.plan(name, limit)) for name in names}
        return tallies, {name: self.summary(tally) for name, tally in tallies.items()}

    def conditions(self, tallies: dict[str, Tally]) -> list[Any]:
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

    def plan(self, split: str, limit: int | None = None) -> Updates:
        """Every utterance is scored once, on one rank."""
        return plan_evaluation(
            self.data, self.config, split, limit, self.group.rank, self.group.size
        )

    def summary(self, tally: Tally) -> Scores:
        """The counts and rates, with the user's metrics as rank 0 finds them."""
        own: Scores = {}
        if self.group.rank == 0:
            references = [row.reference for row in tally.transcripts]
            texts = references, [row.hypothesis for row in tally.transcripts]
            own = {name: float(metric(*map(list, texts))) for name, metric in self.metrics.items()}
        return tally.counts.summary() | self.group.broadcast(own)

    def score(
        self, system: System, updates: Updates, decoder: Decoder | None = None, task: str = ""
    ) -> Tally:
        """All ranks get the tally. Sharded transitions, whole only in a pass, allow no decoder."""
        meter = Meter(system, self.data.hypothesis, training=False)
        for batch, output in self.passes(system, updates, task):
            decoded, lengths = [], batch.packed.num_frames
            for nbest in decoder.decode(output.emissions, lengths, batch.ids) if decoder else ():
                self.group.pulse.arrive()
                decoded.append([hypothesis._replace(path=[]) for hypothesis in nbest])
            meter.add(batch, copy_for_meter(output), decoded)
        tally = sum(self.group.all_gather(meter.take()), Tally())
        tally.transcripts.sort()
        return tally

    @torch.no_grad()
    def passes(
        self, system: System, updates: Updates, task: str = ""
    ) -> Iterator[tuple[Batch, Output]]:
        """A `task` that has a name shows its progress."""
        group, stop = self.group, self.stop
        system.eval()
        with self._feeding.feed([updates], system) as loader:
            shown = bool(task) and group.rank == 0
            for batches in with_progress(loader, task, len(updates), shown):
                votes = group.start_sum([loader.fault is not None, *stop.votes()])
                for batch in batches:
                    group.pulse.arrive()
                    with explaining_memory(batch):
                        output = system(batch)
                    yield batch, output
                num_faults, *stop_votes = votes()
                if num_faults:
                    raise DataFault(group, loader.fault)
                stop.raise_if_agreed(stop_votes)
        system.train()

    def system_with(self, weights: dict[str, Tensor]) -> System:
        system = System(self.config, self.data.preprocessor)
        system.load_state_dict(weights)
        return system.to(self.group.device)


def log_omissions(tally: Tally, split: str) -> None:
    if tally.too_long:
        log.warning(
            f"{len(tally.too_long)} {label(split)} targets are too long for their frames, so they "
            f"count in CER and WER but not in the loss: {shortlist(sorted(tally.too_long), 20)}."
        )
    for error in sorted(tally.unreadable):
        log.warning(f"Scored as all wrong in the {label(split)} split: {error}")
