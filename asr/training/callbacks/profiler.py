"""Trace some updates, for `--profile`."""

from pathlib import Path

import torch

from asr.support.files import writing
from asr.support.log import log
from asr.training.callbacks import Callback
from asr.training.loop import EpochResult, Trainer


class Profiler(Callback):
    """Writes a Chrome trace of the updates `first` to `last`."""

    def __init__(self, folder: Path, first: int, last: int) -> None:
        self.folder, self.first, self.last = folder, first, last
        self._profile: torch.profiler.profile | None = None
        self._written = False

    def before_step(self, trainer: Trainer) -> None:
        is_in_range = self.first <= trainer.progress.updates + 1 <= self.last
        if is_in_range and not self._profile:
            activities = [torch.profiler.ProfilerActivity.CPU]
            if trainer.group.device.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            self._profile = torch.profiler.profile(activities=activities)
            self._profile.start()
            trainer.timers.annotate = True
        elif not is_in_range:
            self._write(trainer)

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
        path = self.folder / f"rank{trainer.group.rank}.trace.json"
        with writing(path):
            self.folder.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(path))
        self._written = True
        log.info(f"The traces are in {self.folder}. Open them in Perfetto or chrome://tracing.")
