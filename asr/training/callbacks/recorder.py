"""Record a run: its scores for `metrics.jsonl` and the trackers, its final test, and traces."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from asr.evaluation.analysis import content_hash, unedited_folder, write_results, write_worst
from asr.evaluation.scoring import log_omissions
from asr.reporting import lines, timing
from asr.reporting.trackers import Tracker
from asr.runs.folder import RunFolder
from asr.runs.weights import fingerprint
from asr.support.files import as_json, writing
from asr.support.log import log
from asr.text.counts import ErrorCounts
from asr.training.callbacks import Callback
from asr.training.loop import EpochResult, Trainer, Validation

_SAMPLES = 3


class Recorder(Callback):
    def __init__(self, folder: RunFolder, trackers: Sequence[Tracker]) -> None:
        self.folder, self.trackers = folder, trackers

    def on_start(self, trainer: Trainer) -> None:
        for tracker in self.trackers:
            tracker.start([json.loads(line) for line in trainer.progress.records])

    def after_step(self, trainer: Trainer) -> None:
        progress, interval = trainer.progress, trainer.config.log.every_steps
        if interval and progress.updates % interval == 0:
            trainer.sync_meters()
            self.record(trainer, "step", progress.epoch + 1, train=progress.recent.summary())
            progress.recent = ErrorCounts()

    def on_validation(self, trainer: Trainer, validation: Validation) -> None:
        if trainer.rank == 0:
            write_worst(self.folder, trainer.data, *next(iter(validation.tallies.items())))
        if validation.in_mid_epoch:
            fields = _validation_fields(trainer, validation)
            epoch = trainer.progress.epoch + 1 if trainer.progress.updates else 0
            self.record(trainer, "validation", epoch, **fields)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        self.record(
            trainer,
            "epoch",
            result.epoch,
            train=result.progress.train.summary(),
            **_validation_fields(trainer, result.validation),
            skipped_updates=result.progress.skipped_updates,
            timing_ms=timing.timer_means(result.timing),
            audio_seconds_per_second=timing.audio_speed(result.timing),
            ranks=result.timing,
        )

    def close(self, trainer: Trainer) -> None:
        for tracker in self.trackers:
            tracker.close()

    def record(self, trainer: Trainer, event: str, epoch: int, **values: Any) -> None:
        if trainer.rank:
            return
        where = {"event": event, "epoch": epoch, "updates": trainer.progress.updates}
        when = {"time": round(time.time(), 3), "learning_rate": trainer.progress.learning_rate}
        line = as_json(where | when | values)
        trainer.progress.records.append(line)
        self.folder.add_record(line)
        for tracker in self.trackers:
            tracker.add(json.loads(line))


def _validation_fields(trainer: Trainer, validation: Validation | None) -> dict[str, Any]:
    if not validation:
        return {"validation": None}
    (name, scores), *others = validation.scores.items()
    rows = validation.tallies[name].transcripts
    return {
        "validation": scores,
        "other_validation": dict(others),
        "is_best": validation.improved,
        "weights": validation.weights,
        "data": content_hash(trainer.data, name, validation.tallies[name]),
        "samples": [row.as_row() for row in rows[:: max(len(rows) // _SAMPLES, 1)][:_SAMPLES]],
    }


class FinalTest(Callback):
    """Tests after the last save, so a restore drops the record and a later end writes it anew."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def on_finish(self, trainer: Trainer) -> None:
        if not (names := trainer.config.evaluation.test_sets):
            return
        with trainer.optimizer.averaged():
            last = trainer.strategy.weights()
        weights = trainer.group.broadcast(trainer.best.weights or last)
        task, weights_id = trainer.scorer.task_with(weights), fingerprint(weights)
        scores = {}
        for name in names:
            tally = trainer.scorer.score(task, trainer.scorer.plan(name))
            scores[name] = trainer.scorer.summary(tally)
            log_omissions(tally, name)
            log.info(f"Test on {name}: {lines.scores(tally.counts)}")
            if trainer.rank == 0:
                output = unedited_folder(self.recorder.folder.evaluation(name))
                basis = {"weights": weights_id, "tuned_on_this_data": False}
                write_results(output, trainer.data, name, tally, scores[name] | basis)
        progress = trainer.progress
        epoch = progress.epoch + 1 if progress.position else progress.epoch
        self.recorder.record(trainer, "test", epoch, test=scores, weights=weights_id)


class Profiler(Callback):
    """Writes a Chrome trace of the updates `first` to `last`, for `--profile`."""

    def __init__(self, folder: Path, first: int, last: int) -> None:
        self.folder, self.first, self.last = folder, first, last
        self._profile: torch.profiler.profile | None = None
        self._written = False

    def before_step(self, trainer: Trainer) -> None:
        if not self.first <= trainer.progress.updates + 1 <= self.last:
            self._write(trainer)
        elif not self._profile:
            activities = [torch.profiler.ProfilerActivity.CPU]
            if trainer.group.device.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            self._profile = torch.profiler.profile(activities=activities)
            self._profile.start()
            trainer.timers.annotate = True

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        if trainer.progress.updates >= self.last:
            self._write(trainer)

    def close(self, trainer: Trainer) -> None:
        self._write(trainer)
        if not self._written:
            log.warning(f"--profile wrote nothing: update {self.first} was not part of this run.")

    def _write(self, trainer: Trainer) -> None:
        if not self._profile:
            return
        profile, self._profile, trainer.timers.annotate = self._profile, None, False
        profile.stop()
        path = self.folder / f"rank{trainer.rank}.trace.json"
        with writing(path):
            self.folder.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(path))
        self._written = True
        log.info(f"The traces are in {self.folder}. Open them in Perfetto or chrome://tracing.")
