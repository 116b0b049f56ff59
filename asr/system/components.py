"""Build the front end, data, model and criterion that a config names."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from asr.config import Config, as_the_run_had, parse_config
from asr.criteria import ASG, CTC, Criterion, Transducer
from asr.data.corpus.holdout import Holdout, Traces
from asr.data.dataset import Data
from asr.data.features.frontend import Frontend, LogMel
from asr.data.features.waveform import Waveform
from asr.models import RNN, TDS, Conformer, Model, TDS2d
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.model import Pretrained
from asr.runs import checkpoints
from asr.support.errors import InputError
from asr.support.files import read_json
from asr.support.imports import make_plugin
from asr.text import Preprocessor

_MODELS: dict[str, Any] = {"tds": TDS, "tds2d": TDS2d, "rnn": RNN, "conformer": Conformer}
_HEAD_KEYS = ("layer", "head", "hidden_size", "num_layers", "dropout")


def resolve(config: Config, run: Path | None = None) -> Config:
    """Fill in what the config leaves to this run, and a pretrained encoder's architecture."""
    saved = _saved_config(run) if run else {}
    if saved:
        config = as_the_run_had(config, saved)
    if config.model_type != "pretrained":
        return config
    model = config.model
    if not model["architecture"]:
        model = model | {"architecture": saved.get("model", {}).get("architecture")}
    if not model["architecture"]:
        model = model | {"architecture": Architecture.fetch(model["name"]).to_json()}
    if (
        rate := Architecture.from_json(model["architecture"]).sample_rate
    ) != config.data.sample_rate:
        raise InputError(f"{model['name']} takes audio at {rate} Hz. Set data.sample_rate to that.")
    is_fixed = model["frozen"] and not model["unfreeze_after"] and model["layer"] != "weighted"
    if config.data.cache_features and not is_fixed:
        raise InputError(
            "data.cache_features keeps one layer of an encoder that stays frozen. Turn it off to "
            "train the encoder, or to learn a weighted sum of its layers."
        )
    return config.model_copy(update={"model": model})


def _saved_config(run: Path) -> dict[str, Any]:
    """The folder's, or if that is missing or damaged a checkpoint's. Empty if there is none."""
    with contextlib.suppress(InputError):
        saved = read_json(run / "config.json")
        parse_config(saved)
        return saved
    for checkpoint in checkpoints.newest_first(run / "checkpoints"):
        with contextlib.suppress(InputError):
            return checkpoints.load(checkpoint)["config"]
    return {}


def make_frontend(config: Config) -> Frontend:
    if config.model_type != "pretrained":
        return LogMel(config.data.num_features, config.data.sample_rate, config.data.centre_bins)
    architecture = Architecture.from_json(config.model["architecture"])
    encoder = architecture.config()
    steps = list(zip(encoder.conv_kernel, encoder.conv_stride))
    return Waveform(architecture.sample_rate, architecture.normalise, steps, encoder.hidden_size)


def open_data(
    config: Config, saved: Preprocessor | None = None, holdout: Holdout | Traces | None = None
) -> Data:
    frontend, grapheme_targets = make_frontend(config), config.criterion_type == "transducer"
    return Data(config.data, config.seed, saved, frontend, grapheme_targets, holdout)


@contextlib.contextmanager
def encoding_for_cache(frontend: Frontend, model: Model, device: torch.device) -> Iterator[None]:
    """In this block, a pretrained model's encoder fills the feature cache."""
    if not (isinstance(model, Pretrained) and isinstance(frontend, Waveform)):
        yield
        return
    checksum = hashlib.sha256()  # A name may come to mean other weights.
    for name, tensor in model.encoder.state_dict().items():
        checksum.update(name.encode() + tensor.numpy().tobytes())
    frontend.cache_key = ["encoder", frontend.normalise, checksum.hexdigest()]
    working, threads = copy.deepcopy(model).to(device).eval(), torch.get_num_threads()
    frontend.encode = lambda audio: working.encode(
        audio.to(device), torch.tensor([audio.shape[-1]])
    ).cpu()
    torch.set_num_threads(1)  # The cache gives each core an utterance.
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        frontend.encode = None
        working.cpu()
        torch.cuda.empty_cache()


def make_criterion(config: Config, preprocessor: Preprocessor) -> Criterion:
    kind, keys, num_tokens = config.criterion_type, config.criterion, preprocessor.num_tokens
    if kind == "ctc":
        criterion = CTC(blank=num_tokens, **keys)
        criterion.num_outputs = num_tokens + 1
        return criterion
    if kind == "asg":
        return ASG(num_tokens, **keys)
    if kind == "transducer":
        return Transducer(preprocessor.tokens, preprocessor.graphemes_to_index, **keys)
    own = make_plugin(kind, "criterion_type", Criterion, num_tokens, **keys)
    if not hasattr(own, "num_outputs"):
        raise InputError(f"criterion_type: {kind} must set num_outputs, the number of classes.")
    return own


def make_model(config: Config, num_classes: int, download: bool) -> Model:
    """Without `download`, a pretrained encoder is random, for a checkpoint to fill."""
    kind, keys = config.model_type, config.model
    if kind == "pretrained":
        architecture = Architecture.from_json(keys["architecture"])
        head = {key: keys[key] for key in _HEAD_KEYS}
        return Pretrained(architecture, keys["name"] if download else None, num_classes, **head)
    if kind in _MODELS:
        return _MODELS[kind](config.data.num_features, num_classes, **keys)
    return make_plugin(kind, "model_type", Model, config.data.num_features, num_classes, **keys)
