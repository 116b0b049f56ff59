"""Open the data that a config names, with the front end that its model needs."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator

import torch

from asr.config import Config
from asr.criteria.registry import criterion_entry
from asr.data.corpus.holdout import Holdout, Traces
from asr.data.dataset import Data
from asr.data.features.frontend import Frontend, LogMel
from asr.data.features.waveform import Waveform
from asr.models import Model
from asr.models.registry import model_entry
from asr.text import Preprocessor


def make_frontend(config: Config) -> Frontend:
    if raw_audio := model_entry(config).raw_audio():
        return Waveform(*raw_audio)
    return LogMel(config.data.num_features, config.data.sample_rate, config.data.centre_bins)


def open_data(
    config: Config, saved: Preprocessor | None = None, holdout: Holdout | Traces | None = None
) -> Data:
    frontend, grapheme_targets = make_frontend(config), criterion_entry(config).grapheme_targets
    return Data(config.data, config.seed, saved, frontend, grapheme_targets, holdout)


@contextlib.contextmanager
def encoding_for_cache(frontend: Frontend, model: Model, device: torch.device) -> Iterator[None]:
    """In this block, a pretrained model's encoder fills the feature cache."""
    if not isinstance(frontend, Waveform):
        yield
        return
    checksum = hashlib.sha256()  # A name may come to mean other weights.
    for name, tensor in model.cacheable_part().state_dict().items():
        checksum.update(name.encode() + tensor.numpy().tobytes())
    frontend.cache_key = ["encoder", frontend.normalise, checksum.hexdigest()]
    working, threads = copy.deepcopy(model).to(device).eval(), torch.get_num_threads()
    frontend.encode = lambda audio: working.cacheable_states(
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
