"""Describe and build Hugging Face's models. No code of a model's is run."""

import contextlib
import importlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from asr.models.pretrained.encoder import Encoder
from asr.models.pretrained.spectral import SAMPLE_RATE
from asr.models.pretrained.w2v_bert import W2vBert
from asr.models.pretrained.wav2vec2 import Wav2Vec2, WavLM
from asr.models.pretrained.whisper import Whisper
from asr.support.errors import InputError, shortlist
from asr.support.files import check_version
from asr.support.imports import import_extra
from asr.text import WORDSEP

FORMAT_VERSION = 2
_PHONE_TOKENIZER = "Wav2Vec2PhonemeCTCTokenizer"

# Each family's prefix in transformers' class names and our encoder, by the `model_type` in a
# config.json. XLS-R and MMS have the type of wav2vec 2.0.
FAMILIES: dict[str, tuple[str, type[Encoder]]] = {
    "wav2vec2": ("Wav2Vec2", Wav2Vec2),
    "hubert": ("Hubert", Wav2Vec2),
    "wavlm": ("WavLM", WavLM),
    "wav2vec2-bert": ("Wav2Vec2Bert", W2vBert),
    "whisper": ("Whisper", Whisper),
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
    """Describes a pretrained model in everything but its weights."""

    family: str
    settings: dict[str, Any]  # Its transformers config.
    sample_rate: int
    normalise: bool  # If True, it expects each utterance at zero mean and unit variance.
    version: int = FORMAT_VERSION
    language: str | None = None  # The language of its adapters, if it has a set per language.
    tokens: list[str] | None = None  # Its own head's tokens, less the blank, if that head is kept.
    blank: int = 0  # The blank's class in that head as it was published.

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
        _, encoder = FAMILIES[family]
        rate, normalise = _input_of(name) if encoder.takes_raw_samples else (SAMPLE_RATE, False)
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
        return FAMILIES[self.family][1]

    @quiet_transformers()
    def config(self, dropout: float = 0.0) -> Any:
        kind = self.library_class("Config")
        # Other keys, such as an attention implementation, can name code to download.
        plain = kind().to_dict().keys()
        settings = {k: v for k, v in self.settings.items() if k in plain and k[0] != "_"}
        dropouts = dict.fromkeys(self.encoder.dropout_keys, float(dropout))
        return kind(**settings | dropouts | self.encoder.unused_settings)

    @quiet_transformers()
    def build(self, dropout: float, weights_from: str | None, with_head: bool = False) -> Any:
        """Build the transformers model, with the weights of this name or folder, or random ones."""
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
            auto = importlib.import_module("transformers.models.auto.tokenization_auto")
            configs = self.settings, auto.get_tokenizer_config(name)
        size = self._language_head_size(name) if self.language else self.config().vocab_size
        is_numbered = all(isinstance(number, int) for number in tokenizer.encoder.values())
        are_phones = any(config.get("tokenizer_class") == _PHONE_TOKENIZER for config in configs)
        tokens, blank = _tokens_of(tokenizer, size, are_phones) if is_numbered else ([], None)
        if blank is None:
            raise InputError(f"model.name: the vocab.json of {name} is not its head's. Replace it.")
        return replace(self, tokens=tokens, blank=blank)

    def _language_head_size(self, name: str) -> int:
        """Read the size of the language's head, which may count tokens beyond its vocabulary."""
        files = [f"adapter.{self.language}.{suffix}" for suffix in ("safetensors", "bin")]
        with _fetching(name, files[0]):
            try:
                path = _library().utils.cached_file(name, files[0])
            except OSError:
                path = _library().utils.cached_file(name, files[1])
            return len(_library().modeling_utils.load_state_dict(path)["lm_head.weight"])

    def library_class(self, suffix: str) -> Any:
        return getattr(_library(), FAMILIES[self.family][0] + suffix)


def _tokens_of(tokenizer: Any, num_classes: int, are_phones: bool) -> tuple[list[str], int | None]:
    """Return the token of each class but the blank, and the blank's class.

    A class without a token is named by its number. The vocabulary wins over the added tokens, which
    were saved with another language's numbers.
    """
    added = {n: t for t, n in tokenizer.get_added_vocab().items() if t not in tokenizer.encoder}
    names = added | {number: token for token, number in tokenizer.encoder.items()}
    blank = next((n for n in range(num_classes) if names.get(n) == tokenizer.pad_token), None)
    start, tokens = WORDSEP if are_phones else "", dict[str, None]()
    for number in range(num_classes):
        if number == blank:
            continue
        token = names.get(number, "")
        if token == tokenizer.word_delimiter_token or (token == " " and WORDSEP not in tokens):
            token = WORDSEP
        elif token.strip():
            token = start + (token.lower() if tokenizer.do_lower_case and not are_phones else token)
        is_new = token.strip() and token not in tokens
        tokens[token if is_new else f"{start}<class_{number}>"] = None
    return list(tokens), blank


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
