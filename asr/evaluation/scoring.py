"""Score a task on a split, over all ranks, with training's rules for bad audio."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from asr.config import Config
from asr.data.audio import AudioError
from asr.data.audio.parquet import RowGroups
from asr.data.batching.examples import CorpusExamples, Example, failed
from asr.data.batching.loader import Fault, Outage, checked
from asr.data.batching.plan import window_seconds_for
from asr.data.batching.updates import Updates
from asr.data.corpus.splits import label
from asr.data.dataset import Data
from asr.data.epochs import plan_evaluation, plan_updates, seconds_limit
from asr.data.hashing import digest
from asr.decoding.confidence import Evidence
from asr.decoding.search import BeamSearch
from asr.decoding.words import WordTimer
from asr.distributed.device import reader_threads
from asr.distributed.group import DataFault, Group, Stopped
from asr.evaluation.meters import ScoredUtterance, Tally
from asr.inference.route import Decoded, InferenceOptions, Route
from asr.inference.sources import Clip, ReadyWindow, WindowCutter, WindowSource
from asr.inference.vad import Silero
from asr.inference.window_encoder import BatchLimits, Row
from asr.runs import training_text
from asr.runs.run import DATA_ADVICE, Run
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_plugin
from asr.support.log import log
from asr.support.progress import with_progress
from asr.tasks.building import build_task
from asr.tasks.seq2seq import language_settings
from asr.tasks.task import Task, Wanted, Weights
from asr.text import normalised
from asr.text.counts import ErrorCounts
from asr.text.normalised import alphabet_of, differ_in_style

Scores = dict[str, Any]
Metric = Callable[[list[str], list[str]], float]


class Skipped(InputError):
    """An utterance cannot be read, and `data.on_error` says to go on."""


class SplitSources:
    """This rank's utterances of a split, each as a source of windows."""

    def __init__(self, updates: Updates, cutter: WindowCutter, on_error: str) -> None:
        self._updates, self._cutter, self._on_error = updates, cutter, on_error
        numbers = range(len(updates))
        self.positions = [p for n in numbers for part in updates.positions(n) for p in part]
        # A worker puts each utterance's example here before it yields the first window.
        self.examples: dict[int, Example] = {}

    def __iter__(self) -> Iterator[WindowSource]:
        updates, examples, row_groups = self._updates, self._updates.examples, RowGroups()
        for number in range(len(updates)):
            request = updates.request(number, row_groups)
            for position in itertools.chain(*request.positions):
                windows = self._checked_windows(position, request.contents.get(position))
                source = WindowSource(windows, float(updates.seconds[position]))
                if isinstance(examples, CorpusExamples):
                    utterance = examples.corpus[position]
                    source = source._replace(id=utterance.id, language=utterance.language)
                yield source

    def _checked_windows(
        self, position: int, content: bytes | None
    ) -> Generator[ReadyWindow, None, None]:
        """Yield an utterance's windows. After a failure, read again and skip those yielded."""
        windows, num_given = self._windows(position, content), 0

        def reload() -> ReadyWindow | None:
            nonlocal windows
            windows = self._windows(position, content)
            return next(itertools.islice(windows, num_given, None), None)

        def failures_of(_: object) -> list[Example]:
            return [example] if (example := self.examples[position]).error else []

        rules = reload, failures_of, self._updates.examples, self._on_error
        while window := checked(next(windows, None), *rules):
            yield window
            num_given += 1
        if error := self.examples[position].error:
            raise Skipped(error)

    def _windows(self, position: int, content: bytes | None) -> Iterator[ReadyWindow]:
        """Yield an utterance's windows. If the audio fails, stop and store the failed example."""
        examples = self._updates.examples
        if not isinstance(examples, CorpusExamples):  # A dataset module's own features.
            self.examples[position] = example = examples.load(position, 0)
            if not example.error:
                yield ReadyWindow([Clip(Row(example, examples.stage, 0, example.seconds, True))])
            return
        utterance = examples.corpus[position]
        self.examples[position] = example = examples.example_without_inputs(position, utterance)
        try:
            for window in self._cutter.windows(utterance.audio, content=content):
                has_loss = window.is_whole and not self._cutter.vad
                yield _with_target(window, example, examples) if has_loss else window
        except AudioError as error:
            self.examples[position] = failed(example, utterance, error)


def _with_target(window: ReadyWindow, labelled: Example, examples: CorpusExamples) -> ReadyWindow:
    """Add the target for the loss, and take the inputs from the cache if it has them."""
    (clip,) = window.clips
    example = replace(clip.row.example, target=labelled.target)
    row = clip.row._replace(example=example, has_target=True)
    if examples.cache and (cached := examples.cache.get(labelled.position, 0)) is not None:
        example.inputs, example.num_frames = cached, len(cached)
        row = row._replace(stage=examples.stage)
    return window._replace(clips=[clip._replace(row=row)])


def load_metrics(config: Config) -> dict[str, Metric]:
    metrics = {}
    for name, reference in config.evaluation.metrics.items():
        key = f"evaluation.metrics.{name}"
        plugin = import_plugin(reference, key)
        metrics[name] = plugin() if isinstance(plugin, type) else plugin
        if not callable(metrics[name]):
            raise InputError(f"{key}: {reference} must be callable with references and hypotheses.")
        if name in (*ErrorCounts().summary(), normalised.KEY):
            raise InputError(f"{key} has the name of a built-in count. Rename it.")
    return metrics


def check_loss_can_be_monitored(config: Config, data: Data) -> None:
    """Refuse to monitor the loss if no utterance fits one window, since only those have one."""
    if config.evaluation.monitor == "loss" and not config.debug.overfit:
        window = _window_seconds_in_training(data)
        split = config.evaluation.validation_sets[0]
        if len(seconds := data.seconds(split)) and (seconds > window).all():
            raise InputError(
                f"evaluation.monitor is loss, and every recording of the {label(split)} split is "
                f"longer than a window of {window:g} s, and so has no loss. Monitor cer or wer, or "
                "cut the recordings with asr.segment."
            )


class Scorer:
    def __init__(
        self,
        config: Config,
        data: Data,
        group: Group,
        window_seconds: float,
        limits: BatchLimits,
        vad: str | None = None,
    ) -> None:
        self.config, self.data, self.group = config, data, group
        self.metrics, self._vad = load_metrics(config), Silero() if vad else None
        self._window_seconds, self._limits = window_seconds, limits

    @classmethod
    def for_run(cls, run: Run, split: str, options: InferenceOptions, group: Group) -> Self:
        """Open a split of a trained run's data for scoring."""
        if options.vad:
            run.data.utterance_splits("--vad")
        run.open_split(split)
        if run.is_other_data(split) and run.data.holdout.unit and not run.is_new_corpus:
            log.info(DATA_ADVICE)
        config, window_seconds = run.scoring_config(), options.window_seconds or run.window_seconds
        limits = _batch_limits(config, group.size)
        return cls(config, run.data, group, window_seconds, limits, options.vad)

    @classmethod
    def for_training(cls, config: Config, data: Data, group: Group) -> Self:
        """Make a scorer whose passes are no larger than training's, whose memory they share."""
        optim, limits = config.optim, _batch_limits(config, group.size)
        if not config.evaluation.batch_size:
            rows = optim.batch_size and math.ceil(optim.batch_size / group.size)
            share = optim.batch_seconds and optim.batch_seconds / group.size
            limits = BatchLimits(rows, min(filter(None, [share, limits.seconds]), default=None))
        return cls(config, data, group, _window_seconds_in_training(data), limits)

    def validate(self, task: Task) -> tuple[dict[str, Tally], dict[str, Scores]]:
        config, group = self.config, self.group
        if config.debug.overfit:
            updates = plan_updates(self.data, config, 0, group.rank, group.size)
            tallies = {"train": self.score(task, updates)}
        else:
            names, limit = config.evaluation.validation_sets, config.evaluation.max_batches
            tallies = {name: self.score(task, self.plan(name, limit)) for name in names}
        return tallies, {name: self.summary(tally, True) for name, tally in tallies.items()}

    def conditions(self, tallies: dict[str, Tally]) -> list[Any]:
        """Return all that a validation's monitored score depends on, except the weights."""
        keys, (split, tally) = self.config.evaluation, next(iter(tallies.items()))
        fingerprint = None
        if self.group.rank == 0:  # Another machine's copy of a file may have another time.
            examples = self.data.examples(split)
            utterances = [
                ascii((row.reference, examples.audio_state(row.position)))
                for row in tally.transcripts
            ]
            unreadable = [error.partition(": ")[0] for error in tally.unreadable]  # Their origins.
            route: tuple[object, ...] = self._window_seconds, self.config.optim.precision
            route += tuple(language_settings(self.config))
            if self._normalised_decides(tally):
                route += (normalised.normaliser_for(self.config.data.text.language)[:2],)
            fingerprint = digest(sorted(utterances), sorted(unreadable), route)
        metric = keys.metrics.get(keys.monitor)
        return [keys.monitor, keys.direction, metric, self.group.broadcast(fingerprint)]

    def _normalised_decides(self, tally: Tally) -> bool:
        references = (row.reference for row in tally.transcripts)
        return differ_in_style(references, alphabet_of(self.data.tokenizer.tokens))

    def plan(self, split: str, limit: int | None = None) -> Updates:
        """Plan this rank's share of a split. Every utterance is scored once, on one rank."""
        group = self.group
        return plan_evaluation(self.data, self.config, split, limit, group.rank, group.size)

    def summary(self, tally: Tally, compares_weights: bool = False) -> Scores:
        """Return the counts and rates, and the normalised ones and the user's as rank 0 finds them.

        The normalised ones lead if the hypotheses are in another style than the references. With
        `compares_weights`, what the tokens can write decides that, so that it stays the same.
        """
        references = [row.reference for row in tally.transcripts]
        texts = references, [row.hypothesis for row in tally.transcripts]
        values: Scores = {}
        if self.group.rank == 0:
            values = {
                name: float(metric(*map(list, texts))) for name, metric in self.metrics.items()
            }
            leads = self._normalised_decides(tally) if compares_weights else differ_in_style(*texts)
            language = self.config.data.text.language
            values[normalised.KEY] = normalised.normalised_scores(zip(*texts), language, leads)
        return tally.counts.summary() | self.group.broadcast(values)

    def score(
        self,
        task: Task,
        updates: Updates,
        beam: BeamSearch | None = None,
        title: str = "",
        with_evidence: bool = False,
        transcribe: Callable[[Example, Decoded], str] | None = None,
    ) -> Tally:
        """Count the errors and the losses. All ranks get the whole tally.

        `transcribe` replaces the task's hypotheses, for example with those of an export.
        """
        tally, timer = Tally(), WordTimer(task.tokenizer.tokens)

        def count(example: Example, decoded: Decoded) -> None:
            names = example.position, example.id, example.reference
            if transcribe:
                tally.add_transcript(ScoredUtterance(*names, transcribe(example, decoded)))
                return
            evidence: list[Evidence] = []
            transcript = timer.transcript(decoded, evidence=evidence)
            text, whole = transcript.text, decoded.whole
            if whole and self.data.rewrites_tokens and not beam:
                text = self.data.decode(whole.passage.hypothesis.tokens.tolist())
            rows = np.array(evidence, np.float32) if with_evidence else None
            details = transcript.nbest, rows, transcript.language
            tally.add_transcript(ScoredUtterance(*names, text, *details))
            if whole and whole.loss and whole.loss.weight:
                tally.counts.add_loss(*whole.loss)
            elif whole and whole.loss:
                tally.counts.too_long += 1
                tally.too_long.append(example.id)

        for example in self.decode(task, updates, count, title, beam):
            tally.add_unreadable(example)  # Leaving it out would flatter the error rate.
            names = example.position, example.id, example.reference
            tally.add_transcript(ScoredUtterance(*names, hypothesis=""))
        total = sum(self.group.all_gather(tally), Tally())
        total.transcripts.sort(key=lambda utterance: utterance.position)
        return total

    def decode(
        self,
        task: Task,
        updates: Updates,
        visit: Callable[[Example, Decoded], None],
        title: str = "",
        beam: BeamSearch | None = None,
        wanted: Wanted | None = None,
    ) -> list[Example]:
        """Take this rank's utterances through the route, and `visit` each with its passages.

        Return the examples that were skipped as unreadable. With a `title`, progress is shown.
        All ranks must call this together, but none waits for another until its share is done.
        """
        config, group = self.config.data, self.group
        route = Route(task, self._window_seconds, self._vad, self._limits)
        sources = SplitSources(updates, route.cutter, config.on_error)
        readers = config.num_workers or reader_threads(group.device, group.cores)
        num_workers = readers if self.data.is_thread_safe else 1
        results = route.run(sources, num_workers, beam, wanted, group.heartbeat)
        is_shown, skipped = bool(title) and group.rank == 0, []
        fault: Fault | None = None
        was_training = task.training
        task.eval()
        try:
            with contextlib.closing(results), contextlib.suppress(Stopped):
                shown = with_progress(results, title, len(sources.positions), is_shown)
                for decoded, position in zip(shown, sources.positions):
                    with contextlib.suppress(Skipped):
                        visit(sources.examples[position], decoded)
                    if (example := sources.examples.pop(position)).error:
                        skipped.append(example)
        except (InputError, Outage) as error:
            fault = error
        task.train(was_training)
        num_faults, *stop_votes = group.start_sum([fault is not None, *group.stop.votes()])()
        if num_faults:
            raise DataFault(group, fault)
        group.stop.raise_if_agreed(stop_votes)
        return skipped

    def task_with(self, weights: Weights) -> Task:
        task = build_task(self.config, self.data.tokenizer)
        task.load_state_dict(weights)
        return task.place_on(self.group.device)


def _window_seconds_in_training(data: Data) -> float:
    return window_seconds_for(data.frontend, training_text.longest_seconds(data))


def _batch_limits(config: Config, num_ranks: int) -> BatchLimits:
    """Return the limits that a config sets on a rank's passes in evaluation."""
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
