"""`--init_from`: start from another run's weights, as far as they fit."""

from pathlib import Path

from asr.config import Config
from asr.models.registry import model_entry
from asr.runs.run import Run
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.tasks.building import build_task
from asr.tasks.task import Task
from asr.text import Preprocessor


def task_from(source: Path, config: Config, tokenizer: Preprocessor) -> Task:
    """Build a task with what fits of `source`, which is a run folder or a model's file in one."""
    path, best = (source.parent, source.suffix == ".best") if source.is_file() else (source, True)
    parent = Run(path, config)  # Only its weights and tokens are read, so no code of its runs.
    if not any(parent.folder.weights(best=is_best).exists() for is_best in (False, True)):
        raise InputError(f"--init_from: {path} has no model.checkpoint. Give a run folder.")
    theirs, origin = parent.weights(best)
    task, usable = build_task(config, tokenizer), theirs
    if (old := parent.stored_tokenizer or tokenizer).tokens != tokenizer.tokens:
        # Another alphabet of the same size fits by shape, and would mean the wrong letters.
        usable = task.weights_for_new_tokens(theirs, old.tokens)
    ours = task.state_dict()
    fitting = {k: usable[k] for k in ours if k in usable and usable[k].shape == ours[k].shape}
    if not fitting:
        raise InputError(f"--init_from: no tensor of {origin} fits this model. Use its model keys.")

    fresh = [name for name in ours if name not in fitting]
    if fresh and model_entry(config).raw_audio():  # Some of them may be the pretrained model's.
        task = build_task(config, tokenizer, download=True)
    task.load_state_dict(fitting, strict=False)
    log.info(f"Took {len(fitting)} of {len(ours)} tensors from {origin}.")
    if fresh:
        log.info(f"These start afresh: {shortlist(fresh, 100)}.")
    if unused := [name for name in theirs if name not in ours]:
        log.info(f"These have no place here: {shortlist(unused, 100)}.")
    return task
