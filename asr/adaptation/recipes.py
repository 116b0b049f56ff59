"""Size a training to the corpus, the machine and the time: what learns, the batch and the rate.

The settings are those of the recipes `fillets/parakeet`, `fillets/whisper` and `killkan/whisper`.
The costs here are estimates from the models' sizes. Timed updates later settle the run's length.
"""

import math
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

from asr.adaptation.corpus import Corpus, Size
from asr.adaptation.models import Model
from asr.adaptation.stages import Stages
from asr.data.cache import cache_root
from asr.models.pretrained.entry import fine_tuning_config

FINE_TUNED, NEW_HEAD = "fine-tuned", "new head"

_SHARES_THAT_LEARN = 1, 1 / 2, 1 / 4, 1 / 8  # Of the encoder's blocks.
_ENOUGH_EPOCHS = 3  # More blocks learn only if there is time for this many.
_FEWEST_SECONDS = 600  # A training that cannot see this much speech, or all, is not worth starting.
_BYTES_A_WEIGHT, _BYTES_A_LEARNING_WEIGHT = 6, 22  # With the copies that a checkpoint takes.
_HEAD_FLOPS = 1.5e9  # A second of audio in training, for both views.
_HEAD_CACHE_SHARE = 0.4  # The most of the time that filling the cache may take under a new head.
_MANY_HOURS = 10
_SPEEDS = [0.9, 1.0, 1.1]
_LARGEST_BATCH_SECONDS, _LONGEST_WARMUP = 1200, 500
_CPU_PASS_SECONDS = 60


class Scale(NamedTuple):
    """A recipe's batch, for the seconds that it sees in all. The batch grows by their root."""

    batch_seconds: float
    seen_seconds: float
    most_epochs: int  # By then it has converged.


_TUNING, _WHISPER_TUNING = Scale(54, 11_600, 6), Scale(30, 18_600, 4)
_HEAD = Scale(28, 77_000, 100)


class Plan(NamedTuple):
    model: str
    method: str
    config: dict[str, Any]  # The base, to which the settings apply.
    settings: dict[str, Any]
    validation: int  # The number of utterances.
    validation_seconds: float  # What scoring them takes outside training.
    reserve: float  # The seconds for all that follows the training.


def fine_tuning(
    stages: Stages,
    model: Model,
    corpus: Corpus,
    validation: Size,
    extra: float,
    seconds: float,
    reserve: float,
) -> Plan | None:
    """Plan for `seconds` of training on the corpus and `extra` seconds of replayed speech."""
    train = model.padded_in_training(corpus.train.seconds + extra)
    share, is_cached, epochs = _what_learns(stages, model, corpus, train, validation, seconds)
    if epochs * train < min(train, _FEWEST_SECONDS):
        return None
    config = fine_tuning_config(model.name, corpus.data.config.data_path, None)
    settings: dict[str, Any] = {"model.rate_ratio": 1.0, "evaluation.monitor": corpus.rate}
    if share < 1:
        settings["model.top_blocks"] = math.ceil(share * model.architecture.depth())
    if is_cached:
        settings |= {"data.cache_features": True, "data.cache_precision": "auto"}
    if model.is_whisper:
        rate = 0.4 * config["optim"]["learning_rate"]
        settings |= {"data.augment.speeds": _SPEEDS, "optim.freeze": ["decoder.embed_tokens"]}
    else:
        rate = 1e-4 * math.sqrt(1 / 4 / max(share, 1 / 4))
        masks = {"time_masks": 2, "time_width": math.ceil(0.16 * model.frames_a_second)}
        settings["data.augment"] = masks | {"time_share": 0.05, "frequency_width": 64}
    settings["optim.learning_rate"] = float(f"{rate:.2g}")
    scale = _WHISPER_TUNING if model.is_whisper else _TUNING
    settings |= _schedule(stages, scale, train, epochs, model.window_seconds or 1)
    del config["optim"]["max_warmup_share"]
    scoring = stages.scoring_seconds(model, validation)
    return Plan(model.name, FINE_TUNED, config, settings, validation.utterances, scoring, reserve)


def _what_learns(
    stages: Stages, model: Model, corpus: Corpus, train: float, validation: Size, seconds: float
) -> tuple[float, bool, float]:
    """Return the share of the blocks that learn, whether the rest is cached, and the epochs."""
    forward = model.encoder_flops(1, padded=True) / stages.training_speed(model)
    cached = train + validation.seconds
    can_cache = not (stages.machine.is_gpu or model.is_whisper) and cached < _room(corpus, model)

    def options(share: float) -> Iterator[tuple[float, bool]]:
        # A backward pass takes twice a forward one.
        learning, frozen = 3 * (share + model.head_share) * forward, (1 - share) * forward
        yield seconds / (learning + frozen) / train, False
        if can_cache and share < 1:
            yield (seconds - frozen * cached) / learning / train, True

    for share in _SHARES_THAT_LEARN if model.architecture.encoder.resumes else [1]:
        epochs, is_cached = max(options(share))
        needed = model.encoder_weights * (_BYTES_A_WEIGHT + _BYTES_A_LEARNING_WEIGHT * share)
        if needed <= stages.machine.room and (epochs >= _ENOUGH_EPOCHS or share <= 1 / 4):
            break
    return share, is_cached, epochs


def new_head(
    stages: Stages, model: Model, corpus: Corpus, validation: Size, reserve: float
) -> Plan | None:
    """Plan a small conformer over the model's frozen encoder, if there is time to train it."""
    speed, train = stages.training_speed(model), corpus.train.seconds
    seconds = stages.journal.left - reserve
    encoding = model.encoder_flops(1) / stages.scoring_speed(model)
    cacheable = min(_HEAD_CACHE_SHARE * seconds / encoding, _room(corpus, model))
    cacheable -= validation.seconds
    sizes = {"hidden_size": 192, "num_heads": 3, "num_layers": 2}
    if is_large := train > 3600 * _MANY_HOURS:
        sizes = {key: 2 * size for key, size in sizes.items()}
    masks = {"frequency_width": 64, "time_masks": 8, "time_width": 8, "time_share": 0.04}
    config = {
        "data": {
            "text": {"fold_case": True, "remove_punctuation": True},
            "augment": masks | {"consistency_weight": 0.2},
        },
        "model_type": "pretrained",
        "model": {"name": model.name, "head": "conformer", **sizes, "dropout": 0.15},
        "optim": {
            "optimizer": "muon",
            "learning_rate": 0.003,
            "weight_decay": 0.1,
            "schedule": "linear",
            "max_grad_norm": 5,
            "precision": "auto",
        },
    }
    step, settings = _HEAD_FLOPS * (8 if is_large else 1) / speed, dict[str, Any]()
    if train <= cacheable:
        speeds = _SPEEDS if len(_SPEEDS) * train <= cacheable else [1.0]
        settings = {"data.cache_features": True, "data.cache_precision": "auto"}
        settings["data.augment.speeds"] = speeds
        seconds -= encoding * (len(speeds) * train + validation.seconds)
    elif stages.machine.is_gpu:
        step += 2 * model.encoder_flops(1) / speed
    else:  # Many epochs over what can be cached teach more than a part of one over all.
        train = min(max(cacheable, 60), train)
        settings = {"data.cache_features": True, "data.cache_precision": "auto"}
        settings |= corpus.limited("minutes", {"train": round(train / 60, 1) or 0.1})
        seconds -= encoding * (train + validation.seconds)
    if seconds / step < min(train, _FEWEST_SECONDS):
        return None
    settings |= _schedule(stages, _HEAD, train, seconds / step / train, 1)
    scoring = encoding * validation.seconds
    return Plan(model.name, NEW_HEAD, config, settings, validation.utterances, scoring, reserve)


def _schedule(
    stages: Stages, scale: Scale, train: float, epochs: float, unit: float
) -> dict[str, Any]:
    """`train` is an epoch's padded seconds, and a batch has a whole number of `unit` seconds."""
    seen = train * min(epochs, scale.most_epochs)
    batch = scale.batch_seconds * math.sqrt(seen / scale.seen_seconds)
    batch = min(max(batch, scale.batch_seconds / 2), _LARGEST_BATCH_SECONDS, train / 4)
    batch = unit * max(round(batch / unit), 1)
    steps = max(round(seen / batch), 4)
    return {
        "optim.batch_seconds": batch,
        "optim.max_seconds_per_rank": "auto" if stages.machine.is_gpu else _CPU_PASS_SECONDS,
        "optim.epochs": scale.most_epochs,
        "optim.max_steps": steps,
        "optim.warmup_steps": min(max(steps // 10, 3), _LONGEST_WARMUP),
        "evaluation.every_epochs": None,
        "checkpoint.every_epochs": None,
        "checkpoint.every_minutes": min(math.ceil(stages.journal.budget / 60 / 6), 30),
        "checkpoint.keep": 1,
        "log.every_epochs": math.ceil(min(epochs, scale.most_epochs) / 10) or 1,
        "log.timing_table": False,
    }


def _room(corpus: Corpus, model: Model) -> float:
    """Return the seconds of the encoder's states that half of the free disk holds."""
    root = cache_root(corpus.data.config.cache_dir)
    return shutil.disk_usage(root).free / 2 / (4 * model.width * model.frames_a_second)
