"""Prepare a run on rank 0: check the input, build the caches and lock the folder."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.config import Config
from asr.data.batching.plan import rounded_steps
from asr.data.corpus.holdout import History
from asr.data.dataset import Data
from asr.data.epochs import training_examples
from asr.data.features.frontend import Frontend, Stage
from asr.data.features.waveform import Waveform
from asr.distributed.cluster import launch_name
from asr.distributed.device import compute_dtype
from asr.distributed.group import Group
from asr.evaluation.scoring import check_loss_can_be_monitored, load_metrics
from asr.models.registry import model_entry
from asr.runs import lineage, provenance, training_text
from asr.runs.restore import Start
from asr.runs.run import Run, inherited_history
from asr.runs.transfer import Parent, task_from_run
from asr.support.errors import InputError
from asr.support.files import writing
from asr.tasks.building import build_task, open_data, resolve
from asr.tasks.target_fit import check_short_enough, check_some_target_fits
from asr.tasks.task import Task
from asr.text import Preprocessor
from asr.text.published import PublishedTokenizer
from asr.training.parameters import rules_for


@dataclass(frozen=True)
class TrainingOptions:
    """The flags of `asr.train` that are not config keys."""

    mode: str = "new"  # Or "restore", "resume" or "overwrite".
    last_epoch: int | None = None
    init_from: Path | None = None
    config: str | Path | None = None  # The file that the config was read from.
    profile: tuple[int, int] | None = None
    command: str = ""
    continue_command: str = ""


class Prepared(NamedTuple):
    """All that the other ranks need to open the same run and data as rank 0."""

    run: Run
    checkpoint: Path
    has_other_best: bool
    pieces: Preprocessor | None  # Pieces are learned or downloaded once in a run's life.
    history: History
    cache_key: object

    def open_data(self) -> Data:
        data = open_data(self.run.config, self.pieces, self.history)
        data.frontend.cache_key = self.cache_key
        _open_splits(data, self.run.config)
        return data


def prepare(
    run: Run, options: TrainingOptions, group: Group, stack: contextlib.ExitStack
) -> tuple[Prepared, Data]:
    """Make the starting state the folder's newest checkpoint. `stack` gets the folder's lock.

    Every rank then loads that checkpoint, so a fresh start and a restore take the same path.
    """
    folder, mode, last_epoch = run.folder, options.mode, options.last_epoch
    launch = launch_name()
    # A restart has the first attempt's flags, and continues only what that attempt began.
    if folder.was_started_by(launch) and group.cluster.restarts:
        mode, last_epoch = "resume", None
    elif folder.was_started_by(launch):  # An earlier job had the same name.
        with folder.locked():
            folder.note_launch("")
    continues = mode in ("restore", "resume") and folder.holds_a_run()
    if continues:
        run.config = config = run.continued_config(run.config)
    else:
        parent = Parent.at(options.init_from, run.config) if options.init_from else None
        run.config = config = resolve(run.config, parent.config_of_same_model() if parent else None)
    data, task = _check_input(run, continues, options.init_from)

    stack.enter_context(folder.locked())
    start = Start(run, data, task)
    start.choose(mode, last_epoch)
    if config.data.cache_features:
        dtype = compute_dtype(config.data.cache_precision, group.device)
        with _encoding_for_cache(data.frontend, task.model, group.device, dtype):
            _open_splits(data, config)
    files = _description_files(run, data, options)
    if not (continues or mode == "overwrite") and (foreign := folder.foreign_files(files)):
        raise InputError(
            f"{foreign[0]} exists, and the run writes a file of that name. Choose another "
            "--checkpoint_path, or pass --overwrite to move it into set-aside."
        )
    start.clear()
    folder.write_description(files)
    if not continues:  # A restart must never find this run's checkpoint without the note.
        folder.note_launch(launch)
    checkpoint = start.commit(options.init_from)
    folder.note_launch(launch)
    with writing(folder.path):
        provenance.record(folder, config, data, options.command)
    run.remember_trust()
    has_pieces = config.data.num_pieces or isinstance(data.tokenizer, PublishedTokenizer)
    pieces = data.tokenizer if has_pieces else None
    shared = pieces, data.history._replace(holdout=data.holdout), data.frontend.cache_key
    return Prepared(Run(folder.path, config), checkpoint, start.has_other_best, *shared), data


def _check_input(run: Run, continues: bool, init_from: Path | None) -> tuple[Data, Task]:
    """Open the data, and build the task that a new run would start from."""
    config, pieces, history, parent = run.config, None, None, None
    if continues:
        history = run.history
        has_pieces = run.folder.pieces.exists() or run.folder.published_pieces.exists()
        if has_pieces and (config.data.num_pieces or model_entry(config).has_published_head()):
            pieces = copy.copy(run.tokenizer)
            pieces.text_config = config.data.text
    elif init_from:
        history, parent = inherited_history(init_from), Parent.at(init_from, config)
    load_metrics(config)
    data = open_data(config, pieces, history, parent and parent.pieces(config))
    data.check_validation_splits(config.evaluation.validation_sets)
    if parent:
        task = task_from_run(parent, config, data.tokenizer)
    else:
        task = build_task(config, data.tokenizer, download=not continues)
    rules_for(task, config)
    if not continues:
        check_short_enough(data)
    if not (config.data.cache_features and data.frontend.cached_stage is Stage.STATES):
        _open_splits(data, config)  # That cache must wait for the weights that the run starts from.
    task.check_data(data, config.evaluation.validation_sets + config.evaluation.test_sets)
    check_some_target_fits(data, task)
    check_loss_can_be_monitored(config, data)
    return data, task


def _open_splits(data: Data, config: Config) -> None:
    """Read all that training will need, so that a fault shows before the first step."""
    training_examples(data, config)
    for name in config.evaluation.validation_sets + config.evaluation.test_sets:
        data.examples(name)


def _description_files(run: Run, data: Data, options: TrainingOptions) -> dict[str, str | bytes]:
    """Return the files that describe the run, except any that would replace one of its inputs."""
    folder, config = run.folder, run.config
    files = lineage.files(folder, data, not config.debug.overfit) | data.tokenizer.files()
    files |= training_text.files(folder, config, data)
    files |= folder.config_file(
        config.model_dump(), Path(options.config) if options.config else None
    )
    inputs = config.data.tokens, config.data.lexicon, config.decode.lm
    return {
        name: files[name] for name in files if str((folder.path / name).resolve()) not in inputs
    }


@contextlib.contextmanager
def _encoding_for_cache(
    frontend: Frontend, model: Any, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """Let a `CachingEncoder` fill the feature cache in this block, with products of this type."""
    if not isinstance(frontend, Waveform):
        yield
        return
    checksum = hashlib.sha256()  # A name may come to mean other weights.
    for name, tensor in model.cacheable_weights().items():
        checksum.update(name.encode() + tensor.numpy().tobytes())
    is_half = dtype != torch.float32
    settings = model.cacheable_settings() + ([str(dtype)] if is_half else [])
    frontend.cache_key = ["encoder", frontend.normalise, checksum.hexdigest(), *settings]
    is_as_it_is = device.type == "cpu" and not is_half  # A copy could take gigabytes.
    encoder = (model if is_as_it_is else copy.deepcopy(model)).to(device).eval()
    threads = torch.get_num_threads()
    for layer in encoder.modules():
        if isinstance(layer, nn.Linear):  # Or autocast would convert it for each utterance.
            layer.to(dtype)

    def encode(audio: Tensor) -> Tensor:
        length = audio.shape[-1]
        if is_half:  # A CPU then generates code for each shape, so the shapes must be few.
            step = frontend.frame_multiple
            audio = F.pad(audio, (0, rounded_steps(-(-length // step)) * step - length))
        with torch.autocast(device.type, dtype if is_half else None, enabled=is_half):
            states = encoder.cacheable_states(audio.to(device), torch.tensor([length]))
        return states[..., : frontend.num_states(length)].float().cpu()

    frontend.encode = encode
    torch.set_num_threads(1)  # The cache gives each core an utterance.
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        frontend.encode = None
        encoder.cpu()
        torch.cuda.empty_cache()
