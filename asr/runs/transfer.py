"""Start from another run's weights as far as they fit, for `--init_from`."""

from pathlib import Path

from asr.config import Config
from asr.models.registry import model_entry
from asr.runs.run import Run
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.tasks.building import build_task
from asr.tasks.task import Task
from asr.text import Preprocessor


def task_from_run(source: Path, config: Config, tokenizer: Preprocessor) -> Task:
    """Build a task with what fits of `source`, which is a run folder or a model's file in one."""
    path, best = (source.parent, source.suffix == ".best") if source.is_file() else (source, True)
    parent = Run(path, config)  # Only its weights and tokens are read, so none of its code runs.
    if not any(parent.folder.weights(best=is_best).exists() for is_best in (False, True)):
        raise InputError(f"--init_from: {path} has no model.checkpoint. Give a run folder.")
    inherited, origin = parent.weights(best)
    task, usable = build_task(config, tokenizer), inherited
    if (old := parent.stored_tokenizer or tokenizer).tokens != tokenizer.tokens:
        # Another alphabet of the same size fits by shape, and would mean the wrong letters.
        usable = task.weights_for_new_tokens(inherited, old.tokens)
    shapes = {name: tensor.shape for name, tensor in task.state_dict().items()}
    fitting = {name: tensor for name, tensor in usable.items() if tensor.shape == shapes.get(name)}
    if not fitting:
        raise InputError(f"--init_from: no tensor of {origin} fits this model. Use its model keys.")

    fresh = [name for name in shapes if name not in fitting]
    if fresh and model_entry(config).raw_audio():  # Some of them may be the pretrained model's.
        task = build_task(config, tokenizer, download=True)
    task.load_state_dict(fitting, strict=False)
    log.info(f"Took {len(fitting)} of {len(shapes)} tensors from {origin}.")
    if fresh:
        log.info(f"These start afresh: {shortlist(fresh, 100)}.")
    if unused := [name for name in inherited if name not in shapes]:
        log.info(f"These have no place here: {shortlist(unused, 100)}.")
    return task
