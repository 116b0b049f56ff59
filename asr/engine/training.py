"""The training job: what is checked before the ranks start, and how each rank is put together."""

import contextlib
import gc
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from asr.config import Config
from asr.data.batch import Batch
from asr.data.dataset import Data
from asr.engine import checkpoints, device
from asr.engine.callbacks import Callback, Profiler, ProgressBar, Reporter
from asr.engine.evaluation import score_split
from asr.engine.fit import check_some_target_fits
from asr.engine.group import Group
from asr.engine.jobs import DataJob
from asr.engine.loop import Trainer
from asr.engine.progress import Progress
from asr.engine.restore import Start, describe
from asr.engine.run_folder import RunFolder
from asr.engine.saver import Saver
from asr.engine.signals import Stopped, StopRequest
from asr.engine.strategy import distribute
from asr.engine.system import System
from asr.files import write_atomically, writing
from asr.reporting.log import log, log_to_file


class TrainingJob(DataJob):
    def __init__(
        self,
        config: Config,
        folder: Path,
        mode: str = "new",
        last_epoch: int | None = None,
        profile: tuple[int, int] | None = None,
        continue_command: str = "",
    ) -> None:
        super().__init__(config)
        self.folder, self.mode, self.last_epoch = RunFolder(folder), mode, last_epoch
        self.profile, self.continue_command = profile, continue_command

    def open_data(self) -> Data:
        data = Data(self.config.data, self.config.seed)
        data.examples("train", training=True)
        data.examples("validation")
        return data

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        system = System(self.config, self.data.preprocessor.num_tokens)
        check_some_target_fits(self.data, system)
        with self.folder.locked():
            start = Start(self.folder, self.config, self.data, system)
            start.choose(self.mode, self.last_epoch)
            self.checkpoint = start.commit()
            with writing(self.folder.path):
                self.data.preprocessor.save(self.folder.path)
                write_atomically(self.folder.config, self.config.model_dump_json(indent=2) + "\n")
            del start, system
            log_to_file(self.folder.log)
            try:
                yield
            finally:
                log_to_file(None)

    def run(self, group: Group, stop: StopRequest) -> None:
        if group.rank == 0:
            log_to_file(self.folder.log)
        try:
            trainer = self.assemble(group, stop)
            trainer.step.warm_up(Batch([], self.data.frontend))
            gc.freeze()  # Or each full collection would walk all of PyTorch's objects, mid-step.
            with group.watched():
                trainer.fit()
        except Stopped as stopped:
            log.info("Stopped by %s, and saved. Continue with:\n%s", stopped, self.continue_command)
            raise
        finally:
            gc.unfreeze()

    def assemble(self, group: Group, stop: StopRequest) -> Trainer:
        config, data, state = self.config, self.data, checkpoints.load(self.checkpoint)
        system = System(config, data.preprocessor.num_tokens).to(group.device)
        system.dtype = device.compute_dtype(config.optim.precision, group.device)
        size = sum(parameter.numel() for parameter in system.model.parameters())
        log.info("Training %s model with %s parameters.", config.model_type, f"{size:,}")

        progress, description = Progress.from_state_dict(state["progress"]), describe(config, data)
        if progress.position and state["batches"] != description["batches"]:
            log.info("The data or its batches have changed, so the unfinished epoch starts again.")
            progress.start_epoch(progress.epoch)
        if state["best_weights"] and progress.best["cer"] == math.inf:
            # Imported weights come without scores, and a worse epoch must not replace them.
            system.load_state_dict(state["best_weights"])
            tally = score_split(system, data, config, "validation", group, stop)
            progress.note_validation(tally.counts)
        system.load_state_dict(state["weights"])

        saver = Saver(self.folder, config.checkpoint, description, state["best_weights"], progress)
        callbacks: list[Callback] = [Reporter(self.folder), saver]
        if group.rank == 0 and sys.stderr.isatty():
            callbacks.insert(0, ProgressBar())
        if self.profile:
            callbacks.append(Profiler(self.folder.path / "profile", *self.profile))
        trainer = Trainer(
            config, data, distribute(system, config, group), progress, stop, callbacks
        )
        trainer.optimizer.load_state_dict(state["optimizer"])
        return trainer
