"""The config's `data` section. Each key's docstring is its entry in docs/config.md."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asr.config.section import (
    AbsolutePath,
    AbsolutePaths,
    Condition,
    Names,
    Reference,
    Section,
    Share,
    Words,
    explained,
)

Role = Literal[
    "audio",
    "text",
    "id",
    "speaker",
    "language",
    "duration",
    "offset",
    "start",
    "end",
    "channel",
    "split",
]
# The keys of `data` that decide which utterances a split has.
SPLIT_SELECTION_KEYS = (
    "data_path",
    "splits",
    "audio_root",
    "columns",
    "tiers",
    "corrections",
    "num_samples",
    "minutes",
    "fold",
)


_AMOUNT = explained('a positive number, or one for each split, as in {"train": 20}')


class TextConfig(Section):
    unicode_form: Literal["NFC", "NFKC", "NFD", "NFKD", "none"] = "NFC"
    """The Unicode normalisation of transcripts, tokens and lexicon."""
    fold_case: bool = False
    """Write transcripts in lower case. ß, a final sigma and ligatures stay as they are."""
    language: str | None = None
    """A language code, which Whisper is told. `en` has its own normalised scores, `tr` its case."""
    remove_punctuation: bool = False
    """Remove punctuation from transcripts, except marks that are part of a word's spelling."""
    tags: Literal["token", "drop", "letters"] = "token"
    """Treat a tag such as `[noise]` or `<unk>` as one `token`, `drop` it, or keep its `letters`."""

    version: ClassVar[int] = 2  # The rules' version, which a tokeniser stores. It is not a key.

    @property
    def language_code(self) -> str:
        """The language without its region or script, or "" if none is set."""
        return re.split("[-_]", (self.language or "").lower())[0]

    def stored(self) -> dict[str, Any]:
        return self.model_dump() | {"version": self.version}

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "TextConfig":
        keys = {key: value for key, value in stored.items() if key != "version"}
        return (TextConfig if stored.get("version", 1) > 1 else FirstTextRules)(**keys)

    @model_validator(mode="after")
    def _check(self) -> Self:
        code = r"[A-Za-z]{2,3}([-_]\w+)*"
        if self.language is not None and not re.fullmatch(code, self.language):
            raise ValueError(f"language must be a code such as tr or de-AT, not {self.language}")
        return self


class FirstTextRules(TextConfig):
    """The rules of early tokenisers, and of gtn_applications, which takes text as it is."""

    version = 1
    tags: Literal["token", "drop", "letters"] = "letters"


class AugmentConfig(Section):
    frequency_masks: NonNegativeInt = 2
    """The number of frequency bands that SpecAugment masks. Whisper gets no masks by default."""
    frequency_width: NonNegativeInt | None = None
    """The widest frequency mask, in bins. By default 27 of every 80."""
    time_masks: NonNegativeInt = 2
    """The number of spans of frames that SpecAugment masks."""
    time_width: NonNegativeInt = 100
    """The longest time mask, in frames."""
    time_share: Share = 0.2
    """The longest time mask, as a share of its utterance."""
    consistency_weight: NonNegativeFloat = 0.0
    """Train on two masked views, with their disagreement at this weight (CR-CTC), such as 0.2."""
    speeds: Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], Field(min_length=1)] = [1.0]
    """Playback speeds to draw from, to the nearest 0.01, such as [0.9, 1.0, 1.1]."""
    noise_probability: Share = 0.0
    """The chance that an utterance gets added noise."""
    noise_snr_db: Annotated[list[float], Field(min_length=2, max_length=2)] = [10.0, 30.0]
    """The range of signal-to-noise ratios for added noise, in decibels."""
    noise_path: AbsolutePath | None = None
    """A folder of noise recordings. Without one, the noise ranges from white to a rumble."""
    pause_probability: Share = 0.0
    """The chance that an utterance gets a stretch of silence or noise before or after it."""
    pause_seconds: Annotated[float, Field(gt=0, le=600)] = 4.0
    """The longest stretch of silence or noise that `pause_probability` adds, in seconds."""
    join_probability: Share = 0.0
    """The chance that an utterance is joined end to end with others, with or without a pause."""

    def conditions(self) -> list[Condition]:
        return [
            Condition("frequency_width", self.frequency_masks, "frequency_masks above 0"),
            Condition("time_width time_share", self.time_masks, "time_masks above 0"),
            Condition("pause_seconds", self.pause_probability, "a pause_probability"),
            Condition("noise_snr_db", self.noise_probability, "a noise_probability"),
        ]


class CorpusConfig(Section):
    dataset: Reference
    """A dataset module's name, the path of its `.py` file, or `auto` to recognise the layout."""
    data_path: AbsolutePath
    """The corpus: a folder, or one list file."""
    splits: dict[str, Names] = {}
    """The files or subsets of each split, such as {"train": ["a", "b"], "validation": ["dev"]}."""
    audio_root: AbsolutePath | None = None
    """The folder that relative audio paths, and placeholders such as `{root}`, start from."""
    columns: dict[Role, str] = {}
    """The column or key for each role, where the usual names do not settle it. "" reads none."""
    tiers: Words = []
    """The tiers of annotation files to read, such as ["tx@*"], or the language of subtitles."""
    allow_commands: bool = False
    """Run the shell commands in a `wav.scp` or a Lhotse source."""
    duration_cuts: bool = True
    """In a NeMo manifest, a `duration` without an `offset` cuts a longer file, as in NeMo."""
    score_by: Words = []
    """Columns of the corpus, such as ["age", "accent"], for each of whose values to give scores."""
    weight: PositiveFloat = 1.0
    """How often an epoch sees each training utterance of this corpus; 0.5 is a random half."""


class DataConfig(CorpusConfig):
    num_features: PositiveInt = 80
    """The number of mel bins."""
    centre_bins: bool = False
    """Remove each bin's own mean over the utterance, rather than one mean for all bins."""
    sherpa_features: bool | None = None
    """Use the filter banks that sherpa-onnx gives a transducer. By default, for RNN-T and TDT."""
    sample_rate: Annotated[int, Field(ge=1000, le=192_000)] = 16_000
    """Audio is mixed to mono and resampled to this rate."""
    tokens: AbsolutePath | None = None
    """A tokens file or a sentencepiece model. By default, the characters of the training text."""
    num_pieces: PositiveInt | None = None
    """Without `tokens`, learn this many word pieces from the training text when a run starts."""
    piece_algorithm: Literal["unigram", "bpe"] = "unigram"
    """How `num_pieces` and `asr.wordpieces` learn word pieces: `unigram` or `bpe`."""
    lexicon: AbsolutePath | None = None
    """A file that spells words in tokens."""
    prepend_wordsep: bool = False
    """Start each target with the word separator."""
    append_wordsep: bool | None = None
    """End each target with the word separator. By default, only for published fairseq heads."""
    use_words: bool = False
    """The `use_words` argument of a dataset module's own `Preprocessor`."""
    subword_sampling: PositiveFloat | None = None
    """Sample a sentencepiece model's segmentations with this exponent, such as 0.2."""
    text: TextConfig = TextConfig()
    augment: AugmentConfig = AugmentConfig()
    mix: list[CorpusConfig] = []
    """Further corpora to train on."""
    exclude: AbsolutePath | None = None
    """A file that lists utterances to leave out of training, such as `asr.audit` writes."""
    corrections: AbsolutePaths = []
    """Files of corrections from `asr.serve --review`, for all splits. A later one overrules."""
    num_samples: Annotated[PositiveInt | dict[str, PositiveInt] | None, _AMOUNT] = None
    """Use only this many random utterances of each split, or by split, as in {"train": 500}."""
    minutes: Annotated[PositiveFloat | dict[str, PositiveFloat] | None, _AMOUNT] = None
    """Use only this many random minutes of each split, or by split, as in {"train": 20}."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of training audio that is held out if the corpus has no validation split."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Pool the training and validation splits, and cut them into this many folds by speaker."""
    fold: NonNegativeInt = 0
    """The fold to validate on, counted from 0."""
    train_on_validation: bool = False
    """Train on the validation split too. The last weights then count as the best."""
    min_duration: NonNegativeFloat = 0.0
    """Leave utterances shorter than this many seconds out of training."""
    max_duration: PositiveFloat | None = None
    """Leave utterances longer than this many seconds out of training."""
    on_error: Literal["stop", "skip"] = "stop"
    """On a broken line or unreadable audio, `stop`, or `skip` it and count and list it."""
    num_workers: NonNegativeInt | None = None
    """Loader processes per rank, or threads in scoring. By default, set from the spare cores."""
    cache_features: bool = False
    """Compute features, or a frozen encoder's outputs, once and keep them on disk."""
    cache_precision: Literal["fp32", "bf16", "auto"] = "fp32"
    """The precision in which a frozen encoder fills the cache. `auto` chooses by the hardware."""
    cache_dir: AbsolutePath | None = None
    """Where indexes and features are cached. By default `asr` in the user's cache folder."""

    def limits_of(self, split: str) -> tuple[float | None, float | None]:
        """Return the most utterances and the most minutes to use of a split."""
        count, minutes = (
            limit.get(split) if isinstance(limit, dict) else limit
            for limit in (self.num_samples, self.minutes)
        )
        return count, minutes

    def conditions(self) -> list[Condition]:
        return [
            Condition("cache_precision", self.cache_features, "cache_features"),
            Condition("holdout", not self.folds, "a run without folds"),
        ]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cache_features and self.augment.noise_probability:
            raise ValueError("noise is added to audio, so it needs data.cache_features false")
        if self.max_duration is not None and self.max_duration < self.min_duration:
            raise ValueError("max_duration is below min_duration")
        if self.fold >= (self.folds or 1):
            raise ValueError(f"fold {self.fold} needs data.folds of {self.fold + 1} or more")
        return self
