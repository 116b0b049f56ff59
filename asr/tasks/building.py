"""Check a config's model and criterion, and build its task and its data."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from asr.config import Config
from asr.config.load import flatten, idle_keys, validate_config
from asr.criteria.registry import PluginCriterion, criterion_entry
from asr.data.corpus.holdout import History
from asr.data.dataset import Data
from asr.data.protocol import open_dataset
from asr.models.registry import model_entry
from asr.support.errors import InputError
from asr.support.imports import import_plugin, make_plugin
from asr.tasks.frames import FrameTask
from asr.tasks.rnnt import TransducerTask
from asr.tasks.seq2seq import Seq2SeqTask, window_plan
from asr.tasks.task import PARTS, Setup, Task, make_frontend
from asr.text import Preprocessor, Tokenizer
from asr.text.published import PublishedPieces

_TASKS: dict[str, Callable[[Setup], Task]] = {
    "rnnt": TransducerTask,
    "tdt": TransducerTask,
    "seq2seq": Seq2SeqTask,
}


def parse_config(
    raw: Any, overrides: Sequence[str] = (), source: str = "The config", is_stored: bool = False
) -> Config:
    """Validate a config, and fill in the defaults of its model and criterion.

    A key without effect is refused. It is dropped instead if a later override took its effect
    away, or if a run has stored it.
    """
    config, idle = _validated(raw, overrides, source)
    if not idle:
        return config
    values, refused = dict(flatten(config.model_dump())), dict(idle)
    for count in range(len(overrides) + 1):
        with contextlib.suppress(InputError):  # A later override may supply a required key.
            earlier, idle_then = _validated(raw, overrides[:count], source)
            for key, value in flatten(earlier.model_dump()):
                is_excused = key not in idle_then or (is_stored and not count)
                if key in idle and value == values[key] and is_excused:
                    refused.pop(key, None)
    if refused:
        raise InputError(
            "\n".join(
                f"{source}: {key} has no effect, since it needs {need}. Remove it."
                for key, (_, need) in refused.items()
            )
        )
    defaults = [f"{key}={json.dumps(default)}" for key, (default, _) in idle.items()]
    return _validated(raw, [*overrides, *defaults], source)[0]


def _validated(
    raw: Any, overrides: Sequence[str], source: str
) -> tuple[Config, dict[str, tuple[Any, str]]]:
    config = validate_config(raw, overrides, source)
    model, criterion = model_entry(config, source), criterion_entry(config, source)
    idle = [*idle_keys(config), *idle_keys(model, "model."), *idle_keys(criterion, "criterion.")]
    settings = {"model": model.settings(), "criterion": criterion.settings()}
    return config.model_copy(update=settings), {key: (default, need) for key, default, need in idle}


def resolve(config: Config, stored: Config | None = None) -> Config:
    """Fill in what a config leaves to its run's start, from the `stored` config if there is one."""
    model = model_entry(config).resolved(config.data, stored.model if stored else {})
    config = config.model_copy(update={"model": model.settings()})
    if model.has_published_head():
        config = _with_published_criterion(config)
        return _with_whispers_defaults(config) if config.criterion_type == "seq2seq" else config
    if config.criterion_type == "seq2seq":
        raise InputError(
            "criterion_type seq2seq needs Whisper's own decoder. Set model_type to pretrained, "
            "model.name to a Whisper and model.head to published."
        )
    return config


def _with_published_criterion(config: Config) -> Config:
    """Give the criterion the shape of the published head, or refuse one that has another."""
    (kind, keys), entry = model_entry(config).published_criterion(), criterion_entry(config)
    if not (config.criterion_type == kind or (kind == "ctc" and entry.takes_published_head)):
        raise InputError(
            f"The published head was trained with {kind.upper()}. Set criterion_type to {kind}, or "
            "remove model.head."
        )
    settings, fields = dict(config.criterion), type(entry).model_fields
    for key, value in keys.items():
        if settings[key] == fields[key].default:
            settings[key] = value
        elif settings[key] != value and key not in entry.changeable_keys():
            raise InputError(f"criterion.{key} is {value} in the published head. Remove it.")
    return config.model_copy(update={"criterion": settings})


def _with_whispers_defaults(config: Config) -> Config:
    """Each beam of a decoder holds its own attention, and masked words teach it to invent them."""
    decode, augment = config.decode, config.data.augment
    if "beam_size" not in decode.model_fields_set:
        decode = decode.model_copy(update={"beam_size": 5})
    if not any(key.startswith(("frequency_", "time_")) for key in augment.model_fields_set):
        augment = augment.model_copy(update={"frequency_masks": 0, "time_masks": 0})
    data = config.data.model_copy(update={"augment": augment})
    return config.model_copy(update={"decode": decode, "data": data})


def build_task(config: Config, tokenizer: Tokenizer, download: bool = False) -> Task:
    """Build the task with the first weights of the config's seed."""
    entry, setup, key = (
        criterion_entry(config),
        Setup(config, tokenizer, download),
        "criterion_type",
    )
    kind = import_plugin(entry.reference, key) if isinstance(entry, PluginCriterion) else None
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        if isinstance(kind, type) and issubclass(kind, Task):
            task = make_plugin(config.criterion_type, key, Task, setup, **config.criterion)
        else:
            task = _TASKS.get(config.criterion_type, FrameTask)(setup)
    if stray := [name for name in task.state_dict() if name.partition(".")[0] not in PARTS]:
        raise InputError(f"{key}: a run would not store {stray[0]}. Put that layer in self.head.")
    if config.data.augment.consistency_weight and not isinstance(task, FrameTask):
        raise InputError(
            "data.augment.consistency_weight needs a class for each frame, as criterion_type ctc "
            "has. Remove it."
        )
    task.share_dropout_keys()
    return task


def open_data(
    config: Config,
    tokenizer: Preprocessor | None = None,
    history: History | None = None,
    pieces: PublishedPieces | None = None,
) -> Data:
    """Open the data with the model's front end. By default the training text gives the tokens.

    `pieces` stand in for those of a published head, which would otherwise be downloaded.
    """
    data = open_dataset(
        config.data,
        config.seed,
        saved=tokenizer,
        frontend=make_frontend(config),
        grapheme_targets=criterion_entry(config).grapheme_targets,
        history=history,
        published=None if tokenizer else pieces or model_entry(config).published_tokens(),
        evaluation=config.evaluation,
        holds_out=not config.debug.overfit,  # That run validates on its training batches.
    )
    if config.criterion_type == "seq2seq":
        data.utterance_splits("Whisper")
        data.window_plan = window_plan(config)
    if config.data.score_by:
        data.utterance_splits("data.score_by")
    if model_entry(config).streams():
        data.utterance_splits("A model that streams")
    return data
