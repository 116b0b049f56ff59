"""Describe and build Hugging Face's wav2vec 2.0, HuBERT and WavLM. No code of a model's is run."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from asr.support.errors import InputError, shortlist
from asr.support.files import check_version
from asr.support.imports import import_extra

FORMAT_VERSION = 1

_FAMILIES = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}
_DROPOUTS = ("hidden_dropout", "attention_dropout", "activation_dropout", "feat_proj_dropout")


@dataclass(frozen=True)
class Architecture:
    """All of an encoder but its weights."""

    family: str
    settings: dict[str, Any]  # Its transformers config.
    sample_rate: int
    normalise: bool  # Whether it expects each utterance at zero mean and unit variance.
    version: int = FORMAT_VERSION

    @classmethod
    def fetch(cls, name: str) -> "Architecture":
        library = _library()
        with _fetching(name):
            settings, _ = library.PretrainedConfig.get_config_dict(name)
            if not settings:
                raise OSError("it has no config.json")
        family = settings.get("model_type")
        if family not in _FAMILIES or settings.get("conv_pos_batch_norm"):
            raise InputError(
                f"model.name: {name} is a {family} model. Choose a wav2vec 2.0, HuBERT or WavLM "
                "one without batch norm."
            )
        try:
            extractor = library.Wav2Vec2FeatureExtractor.from_pretrained(name)
        except OSError:  # A folder from `model.save_pretrained` has no preprocessor_config.json.
            extractor = library.Wav2Vec2FeatureExtractor()
        return cls(family, settings, extractor.sampling_rate, extractor.do_normalize)

    @classmethod
    def from_json(cls, text: str) -> "Architecture":
        with contextlib.suppress(ValueError, TypeError, KeyError):
            stored = json.loads(text)
            check_version(stored["version"], FORMAT_VERSION, "model.architecture")
            if stored["family"] in _FAMILIES:
                return cls(**stored)
        raise InputError("model.architecture is damaged. Remove that key.")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def config(self, dropout: float = 0.0) -> Any:
        kind = getattr(_library(), f"{_FAMILIES[self.family]}Config")
        # Other keys, such as an attention implementation, can name code to download.
        plain = kind().to_dict().keys()
        settings = {k: v for k, v in self.settings.items() if k in plain and k[0] != "_"}
        return kind(**settings | dict.fromkeys(_DROPOUTS, float(dropout)))

    def build(self, dropout: float, weights_from: str | None) -> Any:
        """The transformers model, with the weights of this name or folder, or with random ones."""
        kind, config = getattr(_library(), f"{_FAMILIES[self.family]}Model"), self.config(dropout)
        if weights_from is None:
            return kind(config)
        with _fetching(weights_from):
            model, loading = kind.from_pretrained(
                weights_from, config=config, output_loading_info=True
            )
        if missing := sorted(set(loading["missing_keys"]) - {"masked_spec_embed"}):
            raise InputError(f"model.name: {weights_from} lacks {shortlist(missing, 2)}. Fetch it.")
        return model.to(torch.float32)


def _library() -> Any:
    library = import_extra("transformers", "transformers", "The pretrained model")
    # It would list the weights of the task's head, which are left out on purpose.
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


@contextlib.contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client and the file readers each have their own kinds.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"model.name: {name} cannot be loaded ({reason}). Give a Hugging Face name that you "
            "can reach, or a folder with config.json and the weights."
        ) from None
