"""Decide when to save. The state is copied between steps, and written in the background."""

import copy
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from asr.distributed.cluster import is_under_torchrun
from asr.runs import checkpoints
from asr.runs.folder import RunFolder
from asr.runs.progress import Progress
from asr.runs.weights import usable_weights
from asr.support.processes import run_detached
from asr.training.callbacks import Callback
from asr.training.loop import EpochResult, Trainer, Validation

_LARGE_BYTES = 2**28


class Saver(Callback):
    def __init__(self, folder: RunFolder, description: dict[str, Any], progress: Progress) -> None:
        self.folder, self.description = folder, description
        self._saved = checkpoints.name_for(vars(progress))
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1, "saver")
        self._writing: Future[None] | None = None

    def before_step(self, trainer: Trainer) -> None:
        minutes = trainer.config.checkpoint.every_minutes
        if minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes:
            trainer.request_save()

    def after_step(self, trainer: Trainer) -> None:
        if self._writing and self._writing.done():
            self._finish_writing()
        interval = trainer.config.checkpoint.every_steps
        if trainer.save_agreed or (interval and trainer.progress.updates % interval == 0):
            self._save(trainer)

    def on_validation(self, trainer: Trainer, validation: Validation) -> None:
        if validation.improved and validation.in_mid_epoch:
            self._save(trainer, is_best=True)

    def on_epoch_end(self, trainer: Trainer, result: EpochResult) -> None:
        interval = trainer.config.checkpoint.every_epochs
        improved = bool(result.validation and result.validation.improved)
        if improved or (interval and result.epoch % interval == 0):
            self._save(trainer, improved)

    def on_finish(self, trainer: Trainer) -> None:
        self._save(trainer)
        self._finish_writing()

    def on_stop(self, trainer: Trainer) -> None:
        # torchrun kills its workers 30 s after a signal, which a large write can outlast.
        self._save(trainer, detached=is_under_torchrun())

    def close(self, trainer: Trainer) -> None:
        self._finish_writing()

    def _save(self, trainer: Trainer, is_best: bool = False, detached: bool = False) -> None:
        progress = trainer.progress
        if self._saved == (name := checkpoints.name_for(vars(progress))):
            return
        self._finish_writing()  # One copy at a time bounds the memory.
        trainer.sync_meters()
        state = self.description | {
            "weights": trainer.strategy.weights(),
            "optimizer": trainer.optimizer.state_dict(),
            "progress": progress.state_dict(),
        }
        if is_best:
            trainer.best.weights = usable_weights(state)
        self._saved, self._saved_at = name, time.monotonic()
        if trainer.rank:
            return
        state["best_weights"] = trainer.best.weights
        is_on_cpu = trainer.group.device.type == "cpu"
        # On a CPU, the copy that a write in the background needs would add to the peak of memory.
        waits = is_on_cpu and _learned_bytes(trainer) > _LARGE_BYTES
        if detached and not is_on_cpu:
            state = copy.deepcopy(state)  # A forked process cannot read pinned memory.
        elif is_on_cpu and not waits:
            state["optimizer"] = copy.deepcopy(state["optimizer"])
        keep = trainer.config.checkpoint.keep
        write = functools.partial(checkpoints.save, self.folder, state, keep, is_best)
        if detached:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            run_detached(write)
        else:
            self._writing = self._writer.submit(write)
            if waits:
                self._finish_writing()

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def _learned_bytes(trainer: Trainer) -> int:
    return sum(weight.nbytes for weight in trainer.system.parameters() if weight.requires_grad)
