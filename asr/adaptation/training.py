"""Train by a plan, with as many updates as the timed first ones leave room for.

No rate of the warm-up depends on the run's length. So the run pauses within its warm-up, gets its
length, and goes on as a run with that config would have from its start.
"""

import math
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asr.adaptation.recipes import Plan
from asr.adaptation.stages import Stages
from asr.config.load import as_overrides, with_overrides
from asr.distributed.group import Group
from asr.runs.run import Run, load_config
from asr.support.files import as_json, write_output
from asr.support.log import log
from asr.training.callbacks import Callback
from asr.training.job import train
from asr.training.loop import Trainer, Validation
from asr.training.start import TrainingOptions

# Shares of the time: for timing, for validations, and the lateness at which training is cut short.
_TIMING_SHARE, _VALIDATION_SHARE, _LATE_SHARE = 0.05, 0.05, 0.1
_MOST_VALIDATIONS = 8
_LOADS_A_RESTART, _LOADS_A_SAVE = 5, 1.5  # Their times, in those of loading the model.


class Pace(NamedTuple):
    updates: int  # Those that are done.
    updates_per_epoch: int
    fewest_updates: int  # The run's limits: its warm-up, and its epochs if it has a number of them.
    most_updates: int | None
    update_seconds: float
    validation_seconds: float | None  # None if there has been no validation.


class Trained(NamedTuple):
    epochs: float
    has_converged: bool  # If not, the time has limited it.


class _Paused(Exception):
    pass


class _Stopwatch(Callback):
    """Times the first updates, and then has the run save and pause."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._starts, self._is_last = seconds, list[float](), False
        self._validation: float | None = None

    def on_start(self, trainer: Trainer) -> None:
        self._started = time.monotonic()

    def on_validation(self, trainer: Trainer, validation: Validation) -> None:
        self._validation = self._validation or time.monotonic() - self._started

    def before_step(self, trainer: Trainer) -> None:
        starts, updates = self._starts, trainer.progress.updates
        if self._is_last:
            raise _Paused(self._pace)
        starts.append(time.monotonic())
        is_due = updates + 1 >= trainer.config.optim.warmup_steps
        self._is_last = trainer.group.broadcast(is_due or starts[-1] - starts[0] > self._seconds)
        if self._is_last:
            trainer.request_save()

    def after_step(self, trainer: Trainer) -> None:
        if self._is_last:  # The first updates are slow, since each new shape has to be planned.
            times = [*self._starts[len(self._starts) // 3 :], time.monotonic()]
            optim, per_epoch = trainer.config.optim, trainer.updates_per_epoch
            counts = trainer.progress.updates, per_epoch
            limits = optim.warmup_steps + 1, optim.epochs and optim.epochs * per_epoch
            seconds = (times[-1] - times[0]) / (len(times) - 1)
            self._pace = Pace(*counts, *limits, seconds, self._validation)


class _Deadline(Callback):
    """Ends a run that has become much slower than its timed updates, and notes how far it got."""

    def __init__(self, moment: float) -> None:
        self._moment, self._has_asked = moment, False

    def before_step(self, trainer: Trainer) -> None:
        if time.monotonic() > self._moment and not self._has_asked:
            self._has_asked = True
            log.info("The updates have become slower and the time is up, so training ends here.")
            trainer.request_finish()

    def on_finish(self, trainer: Trainer) -> None:
        progress, most = trainer.progress, trainer.config.optim.epochs
        epochs = progress.epoch + progress.position / max(trainer.updates_per_epoch, 1)
        self.trained = Trained(epochs, epochs >= (most or math.inf) - 0.5)


class Training:
    """`overrides` are the user's, which win over the plan's settings."""

    def __init__(self, stages: Stages, plan: Plan, overrides: Sequence[str], again: str) -> None:
        self._stages, self._plan, self._overrides, self._again = stages, plan, overrides, again
        self.folder, self._config = stages.folder / "training", stages.folder / "recipe.json"

    def run(self, init_from: Path | None, loading: float) -> Trained:
        """Train until the plan's reserve is left. `loading` is the time that the model takes."""
        journal, reserve = self._stages.journal, self._plan.reserve
        stopwatch = _Stopwatch(_TIMING_SHARE * journal.budget)
        pace = journal.once("timing", lambda: self._train(init_from, {}, stopwatch))
        length = journal.once(
            "length", lambda: self._length(Pace(*pace), reserve, loading) if pace else {}
        )

        def finish() -> Any:
            late = journal.left - reserve + _LATE_SHARE * journal.budget
            return self._train(
                init_from, length, _Deadline(time.monotonic() + max(late, 5 * loading))
            )

        return Trained(*journal.once("training", finish))

    def _length(self, pace: Pace, reserve: float, loading: float) -> dict[str, int]:
        journal = self._stages.journal
        # Under a new head the encoder's states are cached, and scoring is little of a pass.
        validation = pace.validation_seconds or self._plan.validation_seconds / 10
        validation += _LOADS_A_SAVE * loading
        count = min(max(int(_VALIDATION_SHARE * journal.budget / validation), 1), _MOST_VALIDATIONS)
        seconds = journal.left - reserve - count * validation - _LOADS_A_RESTART * loading
        steps = pace.updates + max(int(seconds / pace.update_seconds), 1)
        steps = max(steps, pace.fewest_updates)
        steps = min(steps, pace.most_updates or steps)
        log.info(
            f"An update takes {pace.update_seconds:.2g} s, and the run will have "
            f"{steps / pace.updates_per_epoch:,.1f} epochs."
        )
        every = math.ceil(steps / count)
        return {"optim.max_steps": steps, "evaluation.every_steps": every}

    def _train(self, init_from: Path | None, length: dict[str, int], callback: Callback) -> Any:
        raw = with_overrides(self._plan.config, as_overrides(self._plan.settings | length))
        write_output(self._config, text := as_json(raw, indent=2))
        words = ["--config", self._config, "--checkpoint_path", self.folder, "--resume"]
        words += ["--init_from", init_from] if init_from else []
        words += ["--world_size", size] if (size := self._stages.cluster.size) > 1 else []
        words += ["--override", *self._overrides] if self._overrides else []
        command = shlex.join([sys.executable, "-m", "asr.train", *map(str, words)])
        if isinstance(callback, _Deadline):
            log.info(f"The config is {self._config}:\n{text}Training as this does:\n{command}")
        run = Run(self.folder, load_config(self._config, self._overrides))
        options = TrainingOptions(
            "resume", None, init_from, self._config, None, command, self._again
        )
        return self._stages.launch(_train_rank, run, options, callback)


def _train_rank(run: Run, options: TrainingOptions, callback: Callback, group: Group) -> Any:
    try:
        train(run, options, [callback], group)
    except _Paused as paused:
        return paused.args[0]
    return callback.trained if isinstance(callback, _Deadline) else None
