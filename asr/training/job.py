"""Assemble a trainer on each rank, and run it."""

import contextlib
import gc
import sys
from collections.abc import Sequence

from asr.data.dataset import Data
from asr.data.epochs import plan_updates, training_examples
from asr.distributed import device
from asr.distributed.group import DataFault, Group, Stopped
from asr.evaluation.scoring import Scorer
from asr.reporting.trackers import open_trackers
from asr.runs import checkpoints
from asr.runs.progress import Progress
from asr.runs.restore import describe, has_same_batches
from asr.runs.run import Run
from asr.runs.scores import RunScores
from asr.support.imports import make_plugin
from asr.support.log import log, log_to_file
from asr.tasks.building import build_task
from asr.training.best import Best
from asr.training.callbacks import Callback, EarlyStopping
from asr.training.callbacks.recorder import FinalTest, Profiler, Recorder
from asr.training.callbacks.reporter import ProgressBar, Reporter
from asr.training.callbacks.saver import Saver
from asr.training.loop import Trainer
from asr.training.parameters import prepare_layers, rules_for
from asr.training.replay import pool_for_training
from asr.training.sizing import with_fitting_limit
from asr.training.start import Prepared, TrainingOptions, prepare
from asr.training.strategy import distribute
from asr.training.timers import ModelFlops

_WARM_UP_SECONDS = 600  # The first pass compiles, however short the user's limit for a step is.


def train(run: Run, options: TrainingOptions, given: Sequence[Callback], group: Group) -> None:
    """Train this run as one rank of the group. `given` are the callbacks of a Python caller."""
    with contextlib.ExitStack() as stack:
        plugins = [
            make_plugin(entry.type, f"callbacks.{number}", Callback, **entry.options)
            for number, entry in enumerate(run.config.callbacks)
        ]
        opened: list[Data] = []
        stack.enter_context(device.without_cudnn_attention())

        def lead() -> Prepared:
            prepared, data = prepare(run, options, group, stack)
            opened.append(data)
            log_to_file(run.folder.log)
            stack.callback(log_to_file, None)
            return prepared

        prepared = group.prepare(lead, lambda prepared: opened.append(prepared.open_data()))
        debug = run.config.debug
        stack.enter_context(device.debugging(debug.deterministic, debug.detect_anomaly))
        stack.enter_context(device.using_tf32(run.config.optim.tf32))
        advice = f"and saved. Continue with:\n{options.continue_command}"
        try:
            trainer = assemble(prepared, opened[0], options, [*plugins, *given], group)
            if not gc.get_freeze_count():  # A caller's own freeze is left as it is.
                gc.collect()  # Or an earlier job's weights and open files would never be freed.
                gc.freeze()  # Or each full collection would walk all of PyTorch's objects.
                stack.callback(gc.unfreeze)
            with group.watched():
                trainer.fit()
            if group.rank == 0 and (gain := RunScores(run.folder).gain(run.config)):
                log.info(gain)
        except Stopped as stopped:
            log.info(f"Stopped by {stopped.name}, {advice}")
            raise
        except DataFault:
            group.all_gather(None)  # The first rank to fail ends the job, so rank 0 saves first.
            log.info(f"Stopped for a fault in the data, {advice}")
            group.all_gather(None)
            raise


def assemble(
    prepared: Prepared, data: Data, options: TrainingOptions, custom: list[Callback], group: Group
) -> Trainer:
    config, state = prepared.run.config, checkpoints.load(prepared.checkpoint)
    task = build_task(config, data.tokenizer).place_on(group.device)
    task.seed_update(0)
    size = sum(parameter.numel() for parameter in task.model.parameters())
    log.info(f"Training {config.model_type} model with {size:,} parameters.")
    for warning in task.model.speed_warnings(group.device, task.dtype):
        log.warning(warning)
    progress, description = Progress.from_state_dict(state["progress"]), describe(config, data)

    folder, is_first = prepared.run.folder, group.rank == 0
    trackers = open_trackers(config, folder.tensorboard, folder.wandb) if is_first else []
    recorder = Recorder(folder, trackers)
    callbacks: list[Callback] = [ProgressBar()] if is_first and sys.stderr.isatty() else []
    callbacks += [Reporter(), recorder, EarlyStopping(), *custom]
    callbacks += [Saver(folder, description, progress), FinalTest(recorder)]
    if options.profile:
        callbacks.append(Profiler(folder.profile, *options.profile))

    # These passes come before the weights are loaded, as they may change a model's buffers.
    rules, stage = rules_for(task, config), training_examples(data, config).stage
    flops = ModelFlops(task, stage, rules) if config.log.timing_table else None
    prepare_layers(task, config)
    pool = pool_for_training(config, task, group)
    if config.optim.max_seconds_per_rank == "auto":
        updates = plan_updates(data, config, 0, group.rank, group.size)
        config = with_fitting_limit(config, task, updates, group, bool(pool))

    if progress.position and not has_same_batches(state, description):
        log.info("The data or its batches have changed, so the unfinished epoch starts again.")
        progress.start_epoch(progress.epoch)
    scorer = Scorer.for_training(config, data, group)
    best = Best(state["best_weights"], progress, scorer, folder)
    best.note_start(state["weights"])
    if prepared.has_other_best:
        best.compare_with_saved()
    task.load_state_dict(state.pop("weights"))  # Popped, to be freed before the first pass.
    with group.watched(_WARM_UP_SECONDS):  # NCCL connects anew for each kind of collective.
        strategy = distribute(task, config, group, rules, progress.updates, bool(pool))
        trainer = Trainer(config, data, strategy, progress, callbacks, flops, best, pool)
        trainer.optimizer.load_state_dict(state.pop("optimizer"))
        trainer.warm_up()
    return trainer
