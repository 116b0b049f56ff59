"""Describe and build Hugging Face's models. No code of a model's is run."""

import contextlib
import importlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asr.models.pretrained import whisper_files
from asr.models.pretrained.encoder import Encoder
from asr.models.pretrained.granite import Granite
from asr.models.pretrained.parakeet import Parakeet
from asr.models.pretrained.spectral import SAMPLE_RATE
from asr.models.pretrained.w2v_bert import W2vBert
from asr.models.pretrained.wav2vec2 import Wav2Vec2, WavLM
from asr.models.pretrained.whisper import PaddedWhisper, Whisper
from asr.support.errors import InputError, shortlist
from asr.support.files import check_version
from asr.support.imports import import_extra
from asr.text import WORDSEP
from asr.text.published import PublishedPieces

FORMAT_VERSION = 3
_PHONE_TOKENIZER = "Wav2Vec2PhonemeCTCTokenizer"


class Family(NamedTuple):
    prefix: str  # That of its classes' names in transformers.
    encoder: type[Encoder]
    # If it comes only with its head and word pieces, that head's part of the classes' names.
    head: str | None = None


# These go by the `model_type` in a config.json. XLS-R and MMS have the type of wav2vec 2.0.
FAMILIES = {
    "parakeet_ctc": Family("Parakeet", Parakeet, "CTC"),
    "parakeet_rnnt": Family("Parakeet", Parakeet, "RNNT"),
    "parakeet_tdt": Family("Parakeet", Parakeet, "TDT"),
    "granite_speech5_ctc": Family("GraniteSpeech5", Granite, "CTC"),
    "wav2vec2": Family("Wav2Vec2", Wav2Vec2),
    "hubert": Family("Hubert", Wav2Vec2),
    "wavlm": Family("WavLM", WavLM),
    "wav2vec2-bert": Family("Wav2Vec2Bert", W2vBert),
    "whisper": Family("Whisper", Whisper),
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
    revisions: dict[str, str] = field(default_factory=dict)  # Its commit, by its name on the hub.
    generation: dict[str, Any] | None = None  # How Whisper's decoder writes, if that is kept.

    @classmethod
    def fetch(
        cls, name: str, language: str | None = None, with_head: bool = False
    ) -> "Architecture":
        library = _library()
        with _fetching(name):
            settings, _ = library.PretrainedConfig.get_config_dict(name)
            if not settings:
                raise OSError("it has no config.json")
            # The hub's cache keeps each file in a folder that is named for its commit.
            folder = Path(library.utils.cached_file(name, library.CONFIG_NAME)).parent
        revision = None if Path(name).is_dir() else folder.name
        family = settings.get("model_type")
        if family not in FAMILIES or settings.get("conv_pos_batch_norm"):
            raise InputError(
                f"model.name: {name} is a {family} model. Choose a Parakeet, Granite TurboCTC, "
                "Whisper, w2v-BERT, wav2vec 2.0, XLS-R, MMS, HuBERT or WavLM one, the last five "
                "without batch norm."
            )
        if language and not settings.get("adapter_attn_dim"):
            raise InputError(f"model.language: {name} has no adapters for languages. Remove it.")
        takes_samples = FAMILIES[family].encoder.takes_raw_samples
        rate, normalise = _input_of(name, revision) if takes_samples else (SAMPLE_RATE, False)
        pinned = {name: revision} if revision else {}
        architecture = cls(family, settings, rate, normalise, language=language, revisions=pinned)
        with _fetching(name, "its config.json as it was published"):
            architecture.config()  # The library checks the values.
        if architecture.has_pieces:
            return architecture._checked(name)
        if with_head and architecture.criterion_type() == "seq2seq":
            return architecture._with_decoder(name)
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
        return FAMILIES[self.family].encoder if self.generation is None else PaddedWhisper

    @property
    def has_pieces(self) -> bool:
        """True if the model has a head whose tokens are in a `tokenizer.json`."""
        return bool(FAMILIES[self.family].head)

    @property
    def has_head(self) -> bool:
        return bool(self.tokens or self.has_pieces or self.generation)

    @quiet_transformers()
    def config(self, dropout: float = 0.0) -> Any:
        kind = self.library_class("Config")
        plain, dropouts = kind().to_dict(), dict.fromkeys(self.encoder.dropout_keys, float(dropout))
        settings, changes = _known(self.settings, plain), dropouts | self.encoder.unused_settings
        if not self.has_pieces:
            return kind(**settings | changes)
        inner = _known(settings.get("encoder_config") or {}, plain["encoder_config"])
        inner["model_type"] = plain["encoder_config"]["model_type"]
        return kind(**settings | {"encoder_config": inner | changes})

    def encoder_config(self) -> Any:
        return self.config().encoder_config if self.has_pieces else self.config()

    def depth(self) -> int:
        return self.encoder.depth_of(self.encoder_config())

    def stack_of(self, model: Any) -> Any:
        """Return the part of a transformers model that our encoder is made from."""
        return model.encoder if self.has_pieces else model.base_model

    def transducer_keys(self) -> dict[str, Any]:
        """Return the keys of `criterion` that a published transducer's weights decide, if any."""
        if (head := FAMILIES[self.family].head) not in ("RNNT", "TDT"):
            return {}
        config = self.config()
        keys = {"width": config.decoder_hidden_size, "predictor": "lstm"}
        keys |= {
            "num_layers": config.num_decoder_layers,
            "max_symbols": config.max_symbols_per_step,
        }
        return keys | ({"longest_duration": config.durations[-1]} if head == "TDT" else {})

    def criterion_type(self) -> str:
        """Name the criterion that the model's own head was trained with."""
        if self.family == "whisper":
            return "seq2seq"
        return (FAMILIES[self.family].head or "CTC").lower()

    def pieces(self, name: str) -> PublishedPieces:
        if self.generation:
            with _fetching(name, "Whisper's tokeniser"):
                return whisper_files.byte_pieces(name, self._pin(name), self.config().vocab_size)
        with _fetching(name, "a tokenizer.json"):
            path = _library().utils.cached_file(name, "tokenizer.json", **self._pin(name))
        return PublishedPieces.read(Path(path), self.config().vocab_size, self.blank)

    @quiet_transformers()
    def build(self, dropout: float, weights_from: str | None, with_head: bool = False) -> Any:
        """Build the transformers model, with the weights of this name or folder, or unset ones."""
        # A language's file of adapters holds its head too.
        headed = "ForConditionalGeneration" if self.generation else "ForCTC"
        kind = self.library_class(headed if with_head or self.language else "Model")
        config = self.config(dropout)
        if weights_from is None:
            config.vocab_size = len(self.tokens) + 1 if self.tokens else config.vocab_size
            return without_initialising(kind, config)
        pin = self._pin(weights_from)
        with _fetching(weights_from):
            model, loading = kind.from_pretrained(
                weights_from, config=config, output_loading_info=True, dtype=torch.float32, **pin
            )
        if missing := sorted(k for k in loading["missing_keys"] if "masked_spec_embed" not in k):
            raise InputError(f"model.name: {weights_from} lacks {shortlist(missing, 2)}. Fetch it.")
        if self.language:
            with _fetching(weights_from, f"adapter.{self.language}.safetensors"):
                model.load_adapter(self.language, **pin)
        return model.to(torch.float32)

    def _pin(self, name: str) -> dict[str, str]:
        return {"revision": self.revisions[name]} if name in self.revisions else {}

    def _checked(self, name: str) -> "Architecture":
        """Refuse a variant that our features or our joiner would get wrong, and find its blank."""
        with _fetching(name, "the settings of its feature extractor"):
            read = _library().FeatureExtractionMixin.get_feature_extractor_dict
            given, _ = read(name, **self._pin(name))
        config, needed = self.config(), dict(self.encoder.extractor_settings)
        blank = config.pad_token_id
        if self.transducer_keys():
            given, blank = given | config.to_dict(), config.blank_token_id
            needed |= {"hidden_act": "relu", "blank_token_id": config.vocab_size - 1}
            needed["durations"] = list(range(max(len(given.get("durations", ())), 2)))
        for key, value in needed.items():
            if (found := given.get(key, value)) != value:
                raise InputError(
                    f"model.name: {name} has {key} {found}, and only {value} is supported. Choose "
                    "another model."
                )
        return replace(self, blank=blank)

    def _with_decoder(self, name: str) -> "Architecture":
        if not (config := replace(self, generation={}).config()).tie_word_embeddings:
            raise InputError(
                f"model.name: {name} does not tie its last layer to its embeddings, as Whisper "
                "does. Choose another model."
            )
        with _fetching(name, "a whole generation_config.json"):
            given = self.settings | whisper_files.generation_config(name, self._pin(name))
            return replace(self, generation=whisper_files.generation_settings(given, config))

    def _with_tokens(self, name: str) -> "Architecture":
        if not any(kind.endswith("ForCTC") for kind in self.settings.get("architectures") or []):
            raise InputError(
                f"model.name: {name} has no CTC head. Train a new one on it, with model.head set "
                "to linear or conformer (docs/first_model.md)."
            )
        choice, pin = {"target_lang": self.language} if self.language else {}, self._pin(name)
        with _fetching(name, "a vocab.json" + (f" that has {self.language}" if choice else "")):
            tokenizer = _library().Wav2Vec2CTCTokenizer.from_pretrained(name, **choice, **pin)
            auto = importlib.import_module("transformers.models.auto.tokenization_auto")
            configs = self.settings, auto.get_tokenizer_config(name, **pin)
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
                path = _library().utils.cached_file(name, files[0], **self._pin(name))
            except OSError:
                path = _library().utils.cached_file(name, files[1], **self._pin(name))
            return len(_library().modeling_utils.load_state_dict(path)["lm_head.weight"])

    def library_class(self, suffix: str) -> Any:
        """Return the family's `Config`, its bare `Model`, or its model with a head, `ForCTC`."""
        prefix, _, head = FAMILIES[self.family]
        if head:
            suffix = f"{head}Config" if suffix == "Config" else f"For{head}"
        if not hasattr(library := _library(), prefix + suffix):
            raise InputError(
                f"transformers {library.__version__} has no {self.family} models. Upgrade it with "
                "pip install --upgrade transformers."
            )
        return getattr(library, prefix + suffix)


def without_initialising(kind: Any, config: Any) -> Any:
    """Build a model whose weights are about to be loaded. Drawing them would take many seconds."""
    with importlib.import_module("transformers.initialization").no_init_weights():
        return kind(config)


def _known(settings: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    # Other keys, such as an attention implementation, can name code to download.
    return {key: value for key, value in settings.items() if key in plain and key[0] != "_"}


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


def _input_of(name: str, revision: str | None) -> tuple[int, bool]:
    kind = _library().Wav2Vec2FeatureExtractor
    with _fetching(name, "a whole preprocessor_config.json"):
        try:
            extractor = kind.from_pretrained(name, revision=revision or "main")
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
