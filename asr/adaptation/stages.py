"""Run the ordinary commands' jobs as the stages of an adaptation, in its working folder."""

import contextlib
import functools
import io
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asr.adaptation import models
from asr.adaptation.corpus import Corpus, Size
from asr.adaptation.errors import Scored
from asr.adaptation.journal import Journal
from asr.adaptation.models import Model
from asr.config.load import as_overrides
from asr.data.hashing import digest
from asr.distributed import memory
from asr.distributed.cluster import Cluster
from asr.distributed.device import compute_dtype
from asr.distributed.group import Group
from asr.distributed.launcher import launch
from asr.evaluation.job import Evaluation, EvaluationOptions
from asr.runs.derived import convert
from asr.runs.folder import RunFolder
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.support.log import log
from asr.training.timers import peak_flops

# The share of a large matrix product's speed that a model surely reaches, and a first guess of it.
_SURE_SHARE, _GUESSED_SHARE = 0.05, 0.2
_BYTES_A_SECOND, _RANKS_SECONDS = 3e8, 10


class Machine(NamedTuple):
    peak: float  # The FLOPs a second of all ranks together.
    room: float  # The bytes that one rank may take.
    is_gpu: bool


class Stages:
    def __init__(self, folder: Path, journal: Journal, cluster: Cluster, is_online: bool) -> None:
        self.folder, self.journal, self.cluster = folder, journal, cluster
        self.language: str | None = None  # Its rules normalise all texts that are compared.
        self.unused: dict[str, str] = {}  # Why each model that was to be tried was not.
        self._is_online, self._models = is_online, dict[str, Model]()
        self._speeds: dict[str, float] = {}  # The FLOPs a second of each model that was scored.
        self.machine = Machine(*self.once("machine", _measure_machine))

    def once(self, stage: str, job: Callable[..., Any], *arguments: object) -> Any:
        """Run a job on all ranks, unless the journal has its result."""
        return self.journal.once(stage, lambda: self.launch(job, *arguments))

    def launch(self, job: Callable[..., Any], *arguments: object) -> Any:
        try:
            return launch(functools.partial(job, *arguments), self.cluster)
        finally:
            memory.restore_heap()
            torch.cuda.empty_cache()

    def model(self, name: str) -> Model | None:
        """Describe a model, or note why it cannot be had."""
        if name not in self._models and name not in self.unused:
            try:
                if not (self._is_online or models.is_at_hand(name)):
                    raise InputError("it is not on this machine, and the hub cannot be reached.")
                with self.journal.paused():
                    self._models[name] = Model.fetch(name)
            except InputError as error:
                self.leave_out(name, str(error).removeprefix("model.name: "))
        return self._models.get(name)

    def leave_out(self, name: str, reason: str) -> None:
        self.unused[name] = reason
        log.info(f"{name} is not tried: {reason}")

    @contextlib.contextmanager
    def fetching(self, name: str) -> Iterator[None]:
        """Say what the block downloads, if anything, and then stop the clock for it."""
        with contextlib.ExitStack() as stack:
            if not models.is_at_hand(name):
                log.info(models.describe_download(name))
                stack.enter_context(self.journal.paused())
            yield

    def converted(self, name: str) -> Path:
        """Return the run folder of an untouched model, as `asr.convert` makes it."""
        folder = self.folder_of(name)
        if not RunFolder(folder).weights().exists():  # That file is written last.
            shutil.rmtree(folder, ignore_errors=True)
            with self.fetching(name):
                convert(name, folder, [], overwrite=False)
        return folder

    def download(self, model: Model) -> None:
        if not models.is_at_hand(model.name):
            with self.fetching(model.name):
                model.architecture.build(0, model.name)

    def folder_of(self, name: str) -> Path:
        short = f"{Path(name).name}-{digest(name)[:6]}" if Path(name).is_dir() else name
        return self.folder / "models" / re.sub(r"[^\w.-]", "--", short)

    def score(
        self, stage: str, run: Callable[[], Run], language: str | None, **options: Any
    ) -> Scored:
        """Score a validation split as `asr.evaluate` does, by this language's rules."""
        flags = EvaluationOptions(split="validation", overwrite=True, **options)
        result = self.journal.once(stage, lambda: self.launch(_score, run(), flags, language))
        return Scored(*result)

    def score_untouched(
        self, model: Model, corpus: Corpus, count: int, settings: Mapping[str, Any]
    ) -> Scored:
        def run() -> Run:
            folder = self.converted(model.name)
            log.info(f"Scoring {model.name}, untouched, on {size.utterances:,} utterances.")
            return open_run(folder, corpus.sampled(validation=count) | dict(settings))

        size, output = corpus.validation.first(count), self.folder / "scores"
        output /= f"{self.folder_of(model.name).name}-{size.utterances}-{corpus.fingerprint[:6]}"
        scored = self.score(f"score {output.name}", run, self.language, output=output)
        self._speeds[model.name] = model.scoring_flops(size) / scored.seconds
        return scored

    def scoring_speed(self, model: Model) -> float:
        """Return a model's measured FLOPs a second, or else the best that any has reached."""
        best = max(self._speeds.values(), default=_GUESSED_SHARE * self.machine.peak)
        return self._speeds.get(model.name, best)

    def scoring_seconds(self, model: Model, size: Size) -> float:
        return model.scoring_flops(size) / self.scoring_speed(model)

    def affordable(self, size: Size, seconds: float, share: float) -> int:
        """Count the utterances that fit this share of the time, if all of them take `seconds`."""
        return int(size.utterances * min(share * self.journal.budget / max(seconds, 1e-9), 1))

    def loading_seconds(self, model: Model) -> float:
        """Estimate the time that a stage takes to start its ranks and load a model."""
        return 4 * model.encoder_weights / _BYTES_A_SECOND + _RANKS_SECONDS * (
            self.cluster.size > 1
        )

    def training_speed(self, model: Model) -> float:
        """A GPU scores a small sample far below the speed at which it trains."""
        return max(self.scoring_speed(model), _SURE_SHARE * self.machine.peak * self.machine.is_gpu)


def open_run(folder: Path, settings: Mapping[str, Any], data: str | None = None) -> Run:
    """Open a run that this adaptation has made, and so needs no distrust."""
    return Run.open(folder, as_overrides(settings), trust_code=True, data=data)


def _measure_machine(group: Group) -> Machine:
    device = group.device
    peak = sum(group.all_gather(peak_flops(device, compute_dtype("auto", device))))
    room = min(group.all_gather(memory.room(device, group.ranks_on_device())))
    return Machine(peak, room, device.type == "cuda")


def _score(
    run: Run, options: EvaluationOptions, language: str | None, group: Group
) -> Scored | None:
    evaluation = Evaluation(run, options, group)
    group.prepare(evaluation.check, evaluation.load)
    started = time.monotonic()
    with group.watched():
        tally, scores = evaluation.score()
    if group.rank:
        return None
    seconds = time.monotonic() - started
    with contextlib.redirect_stdout(io.StringIO()):
        summary = evaluation.report(tally, scores)
    return Scored.of(run.data, evaluation.split, tally, summary, language, seconds)
