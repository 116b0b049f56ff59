"""Score a system on a split, over all ranks."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from asr.config import Config
from asr.data.batching.examples import Example
from asr.data.batching.shapes import window_seconds_for
from asr.data.batching.updates import Updates
from asr.data.corpus.splits import label
from asr.data.dataset import Data
from asr.data.epochs import plan_evaluation, plan_updates, seconds_limit
from asr.data.hashing import digest
from asr.decoding.beam import BeamSearch
from asr.decoding.confidence import Evidence
from asr.decoding.decoder import Labels
from asr.distributed.device import reader_threads
from asr.distributed.group import Group
from asr.distributed.signals import Stopped, StopRequest
from asr.evaluation.meters import ScoredUtterance, Tally
from asr.evaluation.split_sources import Skipped, SplitSources
from asr.inference.cutting.silero import Silero
from asr.inference.route import Decoded, Route
from asr.inference.window_encoder import BatchLimits, Wanted
from asr.inference.wording import Wording
from asr.runs import training_text
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_plugin
from asr.support.log import log
from asr.support.progress import with_progress
from asr.system.feeding import DataFault, Fault, Outage
from asr.system.system import System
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


def check_loss_can_be_monitored(config: Config, data: Data) -> None:
    """Only an utterance that fits one window has a loss."""
    if data.splits and config.evaluation.monitor == "loss" and not config.debug.overfit:
        window = window_seconds_for(training_text.longest_seconds(data))
        split = config.evaluation.validation_sets[0]
        if (data.splits.usable(split).seconds > window).all():
            raise InputError(
                f"evaluation.monitor is loss, and every recording of the {label(split)} split is "
                f"longer than a window of {window:g} s, and so has no loss. Monitor cer or wer, or "
                "cut the recordings with asr.segment."
            )


class RouteSettings(NamedTuple):
    window_seconds: float
    vad: str | None = None
    limits: BatchLimits | None = None


class Scorer:
    def __init__(
        self, config: Config, data: Data, group: Group, stop: StopRequest, settings: RouteSettings
    ) -> None:
        self.config, self.data, self.group, self.stop = config, data, group, stop
        self.metrics, self._settings = load_metrics(config), settings
        self._vad = Silero() if settings.vad else None

    @classmethod
    def for_training(cls, config: Config, data: Data, group: Group, stop: StopRequest) -> Self:
        """Its passes are no larger than training's, with which they share the memory."""
        optim, limits = config.optim, batch_limits(config, group.size)
        if not config.evaluation.batch_size:
            rows = optim.batch_size and math.ceil(optim.batch_size / group.size)
            share = optim.batch_seconds and optim.batch_seconds / group.size
            limits = BatchLimits(rows, min(filter(None, [share, limits.seconds]), default=None))
        window_seconds = window_seconds_for(training_text.longest_seconds(data))
        return cls(config, data, group, stop, RouteSettings(window_seconds, None, limits))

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
            route = self._settings.window_seconds, self.config.optim.precision
            fingerprint = digest(sorted(utterances), sorted(unreadable), route)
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
        self,
        system: System,
        updates: Updates,
        beam: BeamSearch | None = None,
        task: str = "",
        with_evidence: bool = False,
        transcribe: Callable[[Example, Decoded], str] | None = None,
    ) -> Tally:
        """Count the errors and the losses. All ranks get the whole tally.

        `transcribe` gives the hypotheses of another system, such as an export, in place of these.
        """
        tally, wording = (
            Tally(),
            Wording(Labels.of(system.criterion, self.data.preprocessor.tokens)),
        )

        def count(example: Example, decoded: Decoded) -> None:
            names = example.position, example.id, example.reference
            if transcribe:
                tally.add_transcript(ScoredUtterance(*names, transcribe(example, decoded)))
                return
            evidence: list[Evidence] = []
            transcript = wording.transcript(decoded, evidence=evidence)
            text, whole = transcript.text, decoded.whole
            if whole and not (self.data.splits or beam):  # The module may rewrite the tokens.
                labels = wording.labels.collapse(whole.passage.path)
                text = self.data.hypothesis(system.criterion.unpack(labels))
            rows = np.array(evidence, np.float32) if with_evidence else None
            tally.add_transcript(ScoredUtterance(*names, text, transcript.nbest, rows))
            if whole and whole.loss and whole.loss.fits:
                tally.counts.add_loss(whole.loss.total, whole.loss.terms)
            elif whole and whole.loss:
                tally.counts.too_long += 1
                tally.too_long.append(example.id)

        for example in self.decode(system, updates, count, task, beam):
            tally.add_unreadable(example)  # Leaving it out would flatter the error rate.
            tally.add_transcript(
                ScoredUtterance(example.position, example.id, example.reference, "")
            )
        total = sum(self.group.all_gather(tally), Tally())
        total.transcripts.sort(key=lambda utterance: utterance.position)
        return total

    def decode(
        self,
        system: System,
        updates: Updates,
        visit: Callable[[Example, Decoded], None],
        task: str = "",
        beam: BeamSearch | None = None,
        wanted: Wanted | None = None,
    ) -> list[Example]:
        """Take this rank's utterances through the route, and `visit` each with its passages.

        Return those that were skipped as unreadable. A `task` that has a name shows its progress.
        All ranks must call this together, but none waits for another until its share is done.
        """
        labels = Labels.of(system.criterion, self.data.preprocessor.tokens)
        window_seconds, _, limits = self._settings
        route = Route(system, labels, window_seconds, self._vad, limits)
        sources = SplitSources(updates, route.cutter, self.config.data.on_error)
        heartbeat = functools.partial(self.group.heartbeat, self.stop)
        results = route.run(sources, self._num_workers(), beam, wanted, heartbeat)
        is_shown, skipped = bool(task) and self.group.rank == 0, []
        fault: Fault | None = None
        was_training = system.training
        system.eval()
        try:
            with contextlib.closing(results), contextlib.suppress(Stopped):
                shown = with_progress(results, task, len(sources.positions), is_shown)
                for decoded, position in zip(shown, sources.positions):
                    with contextlib.suppress(Skipped):
                        visit(sources.examples[position], decoded)
                    if (example := sources.examples.pop(position)).error:
                        skipped.append(example)
        except (InputError, Outage) as error:
            fault = error
        system.train(was_training)
        num_faults, *stop_votes = self.group.start_sum([fault is not None, *self.stop.votes()])()
        if num_faults:
            raise DataFault(self.group, fault)
        self.stop.raise_if_agreed(stop_votes)
        return skipped

    def system_with(self, weights: dict[str, Tensor]) -> System:
        system = System(self.config, self.data.preprocessor)
        system.load_state_dict(weights)
        return system.place_on(self.group.device)

    def _num_workers(self) -> int:
        if not self.data.splits:  # A module's own `Dataset` may not be safe on two threads.
            return 1
        return self.config.data.num_workers or reader_threads(self.group.device, self.group.cores)


def batch_limits(config: Config, num_ranks: int) -> BatchLimits:
    """The limits that a config sets on a rank's passes in evaluation."""
    size = config.evaluation.batch_size
    return BatchLimits(size and math.ceil(size / num_ranks), seconds_limit(config))


def log_omissions(tally: Tally, split: str) -> None:
    if tally.too_long:
        log.warning(
            f"{len(tally.too_long)} {label(split)} targets are too long for their frames, so they "
            f"count in CER and WER but not in the loss: {shortlist(sorted(tally.too_long), 20)}."
        )
    for error in sorted(tally.unreadable):
        log.warning(f"Scored as all wrong in the {label(split)} split: {error}")
