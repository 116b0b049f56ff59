"""Describe and build Hugging Face's models. No code of a model's is run."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch

from asr.models.pretrained.encoder import Encoder
from asr.models.pretrained.published import tokens_of
from asr.models.pretrained.spectra import SAMPLE_RATE
from asr.models.pretrained.w2v_bert import W2vBert
from asr.models.pretrained.wav2vec2 import Wav2Vec2, WavLM
from asr.models.pretrained.whisper import Whisper
from asr.support.errors import InputError, shortlist
from asr.support.files import check_version
from asr.support.imports import import_extra

FORMAT_VERSION = 2


class Family(NamedTuple):
    prefix: str  # Of its classes in transformers.
    encoder: type[Encoder]
    unused: dict[str, Any] = {}  # noqa: RUF012  Settings that leave out what is never run.


# By the `model_type` in a config.json. XLS-R and MMS have that of wav2vec 2.0.
FAMILIES = {
    "wav2vec2": Family("Wav2Vec2", Wav2Vec2),
    "hubert": Family("Hubert", Wav2Vec2),
    "wavlm": Family("WavLM", WavLM),
    "wav2vec2-bert": Family("Wav2Vec2Bert", W2vBert),
    "whisper": Family("Whisper", Whisper, {"decoder_layers": 0}),
}


def _library() -> Any:
    return import_extra("transformers", "transformers", "The pretrained model")


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers, which would list the head's weights that we leave out on purpose."""
    logging = _library().logging
    with contextlib.ExitStack() as restoring:
        restoring.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            restoring.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


@dataclass(frozen=True)
class Architecture:
    """All of a model but its weights."""

    family: str
    settings: dict[str, Any]  # Its transformers config.
    sample_rate: int
    normalise: bool  # Whether it expects each utterance at zero mean and unit variance.
    version: int = FORMAT_VERSION
    language: str | None = None  # That of its adapters, if it has some for each of many.
    tokens: list[str] | None = None  # Those of its own head but the blank, if that head is kept.
    blank: int = 0  # In that head as it was published.

    @classmethod
    def fetch(
        cls, name: str, language: str | None = None, with_head: bool = False
    ) -> "Architecture":
        library = _library()
        with _fetching(name):
            settings, _ = library.PretrainedConfig.get_config_dict(name)
            if not settings:
                raise OSError("it has no config.json")
        family = settings.get("model_type")
        if family not in FAMILIES or settings.get("conv_pos_batch_norm"):
            raise InputError(
                f"model.name: {name} is a {family} model. Choose a Whisper, w2v-BERT, wav2vec 2.0, "
                "XLS-R, MMS, HuBERT or WavLM one without batch norm."
            )
        if language and not settings.get("adapter_attn_dim"):
            raise InputError(f"model.language: {name} has no adapters for languages. Remove it.")
        rate, normalise = SAMPLE_RATE, False
        if FAMILIES[family].encoder.takes_raw_samples:
            rate, normalise = _input_of(name)
        architecture = cls(family, settings, rate, normalise, language=language)
        with _fetching(name, "its config.json as it was published"):
            architecture.config()  # The library checks the values.
        return architecture._with_tokens(name) if with_head else architecture

    @classmethod
    def from_json(cls, text: str) -> "Architecture":
        with contextlib.suppress(ValueError, TypeError, KeyError):
            stored = json.loads(text)
            check_version(stored["version"], FORMAT_VERSION, "model.architecture")
            if stored["family"] in FAMILIES:
                return cls(**stored)
        raise InputError("model.architecture is damaged. Remove that key.")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def encoder(self) -> type[Encoder]:
        return FAMILIES[self.family].encoder

    @quiet_transformers()
    def config(self, dropout: float = 0.0) -> Any:
        kind = self.library_class("Config")
        # Other keys, such as an attention implementation, can name code to download.
        plain = kind().to_dict().keys()
        settings = {k: v for k, v in self.settings.items() if k in plain and k[0] != "_"}
        dropouts = dict.fromkeys(self.encoder.dropout_keys, float(dropout))
        return kind(**settings | dropouts | FAMILIES[self.family].unused)

    @quiet_transformers()
    def build(self, dropout: float, weights_from: str | None, with_head: bool = False) -> Any:
        """The transformers model, with the weights of this name or folder, or with random ones."""
        # A language's file of adapters holds its head too.
        kind = self.library_class("ForCTC" if with_head or self.language else "Model")
        config = self.config(dropout)
        if weights_from is None:
            config.vocab_size = len(self.tokens) + 1 if self.tokens else config.vocab_size
            return kind(config)
        with _fetching(weights_from):
            model, loading = kind.from_pretrained(
                weights_from, config=config, output_loading_info=True
            )
        if missing := sorted(k for k in loading["missing_keys"] if "masked_spec_embed" not in k):
            raise InputError(f"model.name: {weights_from} lacks {shortlist(missing, 2)}. Fetch it.")
        if self.language:
            with _fetching(weights_from, f"adapter.{self.language}.safetensors"):
                model.load_adapter(self.language)
        return model.to(torch.float32)

    def _with_tokens(self, name: str) -> "Architecture":
        if not any(kind.endswith("ForCTC") for kind in self.settings.get("architectures") or []):
            raise InputError(
                f"model.name: {name} has no CTC head. Train a new one on it, with model.head set "
                "to linear or conformer (docs/first_model.md)."
            )
        choice = {"target_lang": self.language} if self.language else {}
        with _fetching(name, "a vocab.json" + (f" that has {self.language}" if choice else "")):
            tokenizer = _library().Wav2Vec2CTCTokenizer.from_pretrained(name, **choice)
            kinds = [self.settings.get("tokenizer_class"), _tokenizer_class_of(name)]
        size = self._language_head_size(name) if self.language else self.config().vocab_size
        is_numbered = all(isinstance(number, int) for number in tokenizer.encoder.values())
        are_phones = "Wav2Vec2PhonemeCTCTokenizer" in kinds
        tokens, blank = tokens_of(tokenizer, size, are_phones) if is_numbered else ([], None)
        if blank is None:
            raise InputError(f"model.name: the vocab.json of {name} is not its head's. Replace it.")
        return replace(self, tokens=tokens, blank=blank)

    def _language_head_size(self, name: str) -> int:
        """Each language's head has its own size, which may count tokens beyond its vocabulary."""
        files = [f"adapter.{self.language}.{suffix}" for suffix in ("safetensors", "bin")]
        with _fetching(name, files[0]):
            try:
                path = _library().utils.cached_file(name, files[0])
            except OSError:
                path = _library().utils.cached_file(name, files[1])
            return len(_library().modeling_utils.load_state_dict(path)["lm_head.weight"])

    def library_class(self, suffix: str) -> Any:
        return getattr(_library(), FAMILIES[self.family].prefix + suffix)


def _tokenizer_class_of(name: str) -> str | None:
    auto = import_extra("transformers.models.auto.tokenization_auto", "transformers", "That model")
    return auto.get_tokenizer_config(name).get("tokenizer_class")


def _input_of(name: str) -> tuple[int, bool]:
    kind = _library().Wav2Vec2FeatureExtractor
    with _fetching(name, "a whole preprocessor_config.json"):
        try:
            extractor = kind.from_pretrained(name)
        except OSError as error:
            if isinstance(error.__context__, ValueError):  # The file is there, and is not JSON.
                raise
            extractor = kind()  # A folder from `model.save_pretrained` has no such file.
    return extractor.sampling_rate, extractor.do_normalize


@contextlib.contextmanager
def _fetching(name: str, needed: str = "config.json and the weights") -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # The hub's client and the file readers each have their own kinds.
        reason = str(error).strip().partition("\n")[0].rstrip(".:")
        raise InputError(
            f"model.name: {name} cannot be loaded ({reason}). Give a Hugging Face name that you "
            f"can reach, or a folder with {needed}."
        ) from None
