"""Start from another run's weights as far as they fit, for `--init_from`."""

import json
from pathlib import Path
from typing import NamedTuple, Self

from asr.config import Config
from asr.models.registry import model_entry
from asr.runs.folder import RunFolder
from asr.runs.run import Run
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.tasks.building import build_task
from asr.tasks.task import Task, takes_sherpa_features
from asr.text import Preprocessor
from asr.text.published import PublishedPieces, PublishedTokenizer


class Parent(NamedTuple):
    """The run that `--init_from` names. Only its files are read, so none of its code runs."""

    run: Run
    best: bool

    @classmethod
    def at(cls, source: Path, config: Config) -> Self:
        """`source` is a run folder, or a model's file in one."""
        best = source.suffix == ".best" or not source.is_file()
        return cls(Run(RunFolder.of(source).path, config), best)

    def config_of_same_model(self) -> Config | None:
        """Return its config if that names our pretrained model, whose revision it has pinned."""
        stored, name = self.run.stored_config, self.run.config.model.get("name")
        return stored if stored and name and stored.model.get("name") == name else None

    def pieces(self, config: Config) -> PublishedPieces | None:
        """Return its published word pieces, with the letters that it added, if they are ours."""
        stored, key = self.run.stored_config, "architecture"
        is_same = stored and stored.model.get(key) == config.model.get(key)
        if is_same and model_entry(config).has_published_head():
            tokenizer = self.run.stored_tokenizer
            return tokenizer.source if isinstance(tokenizer, PublishedTokenizer) else None
        return None


def task_from_run(source: Parent, config: Config, tokenizer: Preprocessor) -> Task:
    """Build a task with what fits of the parent's weights."""
    (parent, best), path = source, source.run.folder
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
    may_be_published = [name for name in fresh if not ("lora_" in name or "head.ctc." in name)]
    if may_be_published and model_entry(config).raw_audio():
        del task
        task = build_task(config, tokenizer, download=True)
    task.load_state_dict(fitting, strict=False)
    log.info(f"Took {len(fitting)} of {len(shapes)} tensors from {origin}.")
    stored = parent.stored_config
    if stored and takes_sherpa_features(config) != takes_sherpa_features(stored):
        log.warning(
            f"{path} was trained on other filter banks, which its weights must now get used to. To "
            f"keep them, set data.sherpa_features to {json.dumps(takes_sherpa_features(stored))}."
        )
    if fresh:
        log.info(f"These start afresh: {shortlist(fresh, 100)}.")
    if unused := [name for name in inherited if name not in shapes]:
        log.info(f"These have no place here: {shortlist(unused, 100)}.")
    return task
