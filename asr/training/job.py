"""The training job: what is checked before the ranks start, and how each rank is put together."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from asr.config import Config
from asr.data.corpus.holdout import History
from asr.data.dataset import Data
from asr.data.epochs import plan_updates, training_examples
from asr.data.features.frontend import Stage
from asr.decoding.decoder import Labels
from asr.distributed import device
from asr.distributed.group import Group
from asr.distributed.jobs import DataJob
from asr.distributed.readiness import check_triton
from asr.distributed.signals import Stopped, StopRequest
from asr.evaluation.scoring import Scorer, check_loss_can_be_monitored, load_metrics
from asr.reporting.trackers import open_trackers
from asr.runs import checkpoints, lineage, provenance, training_text, trust
from asr.runs.progress import Progress
from asr.runs.restore import Start, State, describe, has_same_batches
from asr.runs.run_folder import RunFolder
from asr.runs.transfer import system_from
from asr.support.errors import InputError
from asr.support.files import writing
from asr.support.imports import make_plugin
from asr.support.log import log, log_to_file
from asr.system import components
from asr.system.config import resolve
from asr.system.encoding import encoding_for_cache
from asr.system.feeding import DataFault
from asr.system.sizing import with_fitting_limit
from asr.system.system import System
from asr.system.target_fit import check_short_enough, check_some_target_fits
from asr.text import Preprocessor
from asr.training.best import Best
from asr.training.callbacks import Callback
from asr.training.callbacks.control import EarlyStopping, Unfreezing
from asr.training.callbacks.final_test import FinalTest
from asr.training.callbacks.profiler import Profiler
from asr.training.callbacks.progress_bar import ProgressBar
from asr.training.callbacks.recorder import Recorder
from asr.training.callbacks.reporter import Reporter
from asr.training.callbacks.saver import Saver
from asr.training.compiling import prepare_model
from asr.training.flops import ModelFlops
from asr.training.loop import Trainer
from asr.training.parameters import rules_for
from asr.training.replay import pool_for_training
from asr.training.strategy import distribute

_WARM_UP_SECONDS = 600  # The first pass compiles, however short the user's limit for a step is.


@dataclass(frozen=True)
class TrainingOptions:
    """What the command line adds to the config."""

    mode: str = "new"
    last_epoch: int | None = None
    init_from: Path | None = None
    config_path: Path | None = None  # The file that the config was read from.
    profile: tuple[int, int] | None = None
    use_cuda: bool = False
    command: str = ""
    continue_command: str = ""
    launch: str = ""  # Names the job of torchrun or Slurm, over all its restarts.
    is_restart: bool = False


class TrainingJob(DataJob):
    def __init__(self, config: Config, folder: Path, options: TrainingOptions) -> None:
        super().__init__(config)
        self.folder, self.options = RunFolder(folder), options
        self._pieces: Preprocessor | None = None  # Pieces are learned once in a run's life.
        self._cache_key: object = None
        self._history = History()

    def open_data(self) -> Data:
        data = components.open_data(self.config, self._pieces, self._history)
        data.frontend.cache_key = self._cache_key or data.frontend.cache_key
        return data

    def open_splits(self, data: Data) -> None:
        training_examples(data, self.config)
        for name in self.config.evaluation.validation_sets + self.config.evaluation.test_sets:
            data.examples(name)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        folder = self.folder
        self._follow_launcher()
        continues = self.options.mode in ("restore", "resume") and folder.holds_a_run()
        system = self._check_input(continues)
        with folder.locked():
            self._start(system, continues)
            del system
            log_to_file(folder.log)
            try:
                yield
            finally:
                log_to_file(None)

    def _follow_launcher(self) -> None:
        """A restart has the first attempt's flags, and continues only what that attempt began."""
        folder, options = self.folder, self.options
        if not folder.was_started_by(options.launch):
            return
        if options.is_restart:
            self.options = replace(options, mode="resume", last_epoch=None)
        else:  # An earlier job had the same name.
            with folder.locked():
                folder.note_launch("")

    def _check_input(self, continues: bool) -> System:
        """Return the system that a new run would start from."""
        path = self.folder.path
        saved = self.folder.saved_config() if continues else None
        self.config = config = resolve(self.config, saved)
        if continues and config.data.num_pieces and (path / "tokens.model").exists():
            self._pieces = Preprocessor.load(path)
            self._pieces.text_config = config.data.text
        if continues:
            self._history = lineage.load(path)
        elif self.options.init_from:
            self._history = lineage.inherited_from(self.options.init_from)
        if self.options.use_cuda:
            check_triton()
        load_metrics(config)
        self.own_callbacks()
        data = self.data
        data.check_fit_to_validate(config.evaluation.validation_sets)
        if self.options.init_from and not continues:
            system = system_from(self.options.init_from, config, data.preprocessor)
        else:
            system = System(config, data.preprocessor, download=not continues)
        rules_for(system, config)
        Labels.of(system.criterion, data.preprocessor.tokens)  # Validation decodes with these.
        if not continues:
            check_short_enough(data)
        if not (config.data.cache_features and data.frontend.cached_stage is Stage.STATES):
            self.open_splits(data)  # That cache must wait for the weights that the run starts from.
        check_some_target_fits(data, system)
        check_loss_can_be_monitored(config, data)
        return system

    def _start(self, system: System, continues: bool) -> None:
        """Make the starting state the newest checkpoint, and describe the run beside it."""
        config, data, path = self.config, self.data, self.folder.path
        start = Start(self.folder, config, data, system)
        start.choose(self.options.mode, self.options.last_epoch)
        if config.data.cache_features:
            where = torch.device("cuda" if self.options.use_cuda else "cpu")
            dtype = device.compute_dtype(config.data.cache_precision, where)
            with encoding_for_cache(data.frontend, system.model, where, dtype):
                self.open_splits(data)
        self._cache_key = data.frontend.cache_key
        self._pieces = data.preprocessor if config.data.num_pieces else None
        self._history = self._history._replace(holdout=data.splits.holdout if data.splits else None)
        files = lineage.files(data, training=not config.debug.overfit) | data.preprocessor.files()
        files |= training_text.files(config, data)
        files |= self.folder.config_file(config.model_dump(), self.options.config_path)
        files = self._without_inputs(files)
        may_replace = continues or self.options.mode == "overwrite"
        if not may_replace and (foreign := self.folder.foreign_files(files)):
            raise InputError(
                f"{foreign[0]} exists, and the run writes a file of that name. Choose another "
                "--checkpoint_path, or pass --overwrite to move it into set-aside."
            )

        start.clear()
        self.folder.write_description(files)
        if not continues:  # A restart must never find this run's checkpoint without the note.
            self.folder.note_launch(self.options.launch)
        self.checkpoint = start.commit()
        self.folder.note_launch(self.options.launch)
        self._has_other_best = start.has_other_best
        with writing(path):
            provenance.record(path, config, data, self.options.command)
        trust.remember(path, config)

    def _without_inputs(self, files: dict[str, str | bytes]) -> dict[str, str | bytes]:
        """Leave out each file whose place one of the run's own inputs has."""
        data, folder = self.config.data, self.folder.path
        inputs = (data.tokens, data.lexicon, self.config.decode.lm)
        return {
            name: content
            for name, content in files.items()
            if str((folder / name).resolve()) not in inputs
        }

    def run(self, group: Group, stop: StopRequest) -> None:
        if group.rank == 0:
            log_to_file(self.folder.log)
        try:
            debug = self.config.debug
            with (
                device.debugging(debug.deterministic, debug.detect_anomaly),
                device.using_tf32(self.config.optim.tf32),
            ):
                trainer = self.assemble(group, stop)
                gc.freeze()  # Or each full collection would walk all of PyTorch's objects.
                with group.watched():
                    trainer.fit()
        except Stopped as stopped:
            command = self.options.continue_command
            log.info(f"Stopped by {stopped}, and saved. Continue with:\n{command}")
            raise
        except DataFault as fault:
            group.all_gather(None)  # The first rank to fail ends the job, so rank 0 saves first.
            command = self.options.continue_command
            log.info(f"Stopped for a fault in the data, and saved. Continue with:\n{command}")
            group.all_gather(None)
            raise fault.error from None
        finally:
            gc.unfreeze()

    def assemble(self, group: Group, stop: StopRequest) -> Trainer:
        config, data, state = self.config, self.data, checkpoints.load(self.checkpoint)
        system = System(config, data.preprocessor).place_on(group.device)
        size = sum(parameter.numel() for parameter in system.model.parameters())
        log.info(f"Training {config.model_type} model with {size:,} parameters.")
        for warning in system.model.speed_warnings(group.device, system.dtype):
            log.warning(warning)
        examples = training_examples(data, config)
        if examples.shards is not None and not config.data.fill_batches:
            log.warning(
                "No batch is larger than its shard or row group. data.fill_batches=true fills them."
            )

        # These passes come before the weights are loaded, as they may change a model's buffers.
        progress, description = Progress.from_state_dict(state["progress"]), describe(config, data)
        callbacks = self._callbacks(group, description, progress)
        rules = rules_for(system, config)
        flops = ModelFlops(system, examples.stage, rules)
        prepare_model(system.model, config)
        pool = pool_for_training(config, system, group)
        if config.optim.max_seconds_per_rank == "auto":
            updates = plan_updates(data, config, 0, group.rank, group.size)
            config = with_fitting_limit(config, system, updates, group, bool(pool))

        if progress.position and not has_same_batches(state, description):
            log.info("The data or its batches have changed, so the unfinished epoch starts again.")
            progress.start_epoch(progress.epoch)
        scorer = Scorer.for_training(config, data, group, stop)
        best = Best(state["best_weights"], progress, scorer, self.folder)
        if self._has_other_best:
            best.weigh_against_files()
        system.load_state_dict(state["weights"])

        with group.watched(_WARM_UP_SECONDS):  # NCCL connects anew for each kind of collective.
            strategy = distribute(system, config, group, rules, progress.updates, bool(pool))
            trainer = Trainer(config, data, strategy, progress, stop, callbacks, flops, best, pool)
            trainer.optimizer.load_state_dict(state["optimizer"])
            trainer.warm_up()
        return trainer

    def _callbacks(self, group: Group, description: State, progress: Progress) -> list[Callback]:
        config, folder, is_first = self.config, self.folder, group.rank == 0
        saver = Saver(folder, description, progress)
        recorder = Recorder(folder, open_trackers(config, folder.path) if is_first else [])
        callbacks: list[Callback] = [ProgressBar()] if is_first and sys.stderr.isatty() else []
        callbacks += [Reporter(), recorder, EarlyStopping(), *self.own_callbacks(), saver]
        callbacks += [Unfreezing(), FinalTest(recorder)]
        if self.options.profile:
            callbacks.append(Profiler(folder.path / "profile", *self.options.profile))
        return callbacks

    def own_callbacks(self) -> list[Callback]:
        return [
            make_plugin(callback.type, f"callbacks.{number}", Callback, **callback.options)
            for number, callback in enumerate(self.config.callbacks)
        ]
