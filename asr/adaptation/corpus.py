"""Check a corpus before any time is spent on it, and gather what the plan needs to know of it."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr.config import Config, CorpusConfig
from asr.config.load import as_overrides, flatten, validate_config
from asr.curation.survey import survey
from asr.data.corpus import identity
from asr.data.corpus.corpus import Corpus as Split
from asr.decoding.prompts import code_of
from asr.support.errors import InputError
from asr.support.log import log, silenced
from asr.tasks.building import open_data, parse_config
from asr.text.scripts import has_words

# These keys of `data` say what the corpus is, and so apply to every model.
_CORPUS_KEYS = {
    *CorpusConfig.model_fields,
    *("text", "exclude", "corrections", "num_samples", "minutes", "holdout", "folds", "fold"),
    *("min_duration", "max_duration", "on_error", "num_workers", "cache_dir"),
}
# The corpus is opened under this model, which reads any audio and any text.
_STAND_IN = {
    "model_type": "rnn",
    "model": {"cell_type": "GRU", "hidden_size": 1, "num_layers": 1},
    "optim": {"batch_size": 1, "epochs": 1, "learning_rate": 0},
}
_WANTED_VALIDATION_SECONDS, _HOLDOUT_RANGE = 300, (0.1, 0.25)
_CHECKED_MINUTES_A_MINUTE = 10  # Decoding that much audio takes about 2% of the time.
_SAMPLED_TEXTS = 500
# Other kinds of finding are faulty entries, for which `data.on_error` decides.
_FATAL_KINDS = {"overlong audio", "model-labelled"}
_HARMLESS_KINDS = {"duplicate id", "empty text", "shared audio", "shared speaker", "silent audio"}
_UNRELATED_KINDS = {"target too long", "unknown token"}  # These are about the stand-in.


class Size(NamedTuple):
    utterances: int
    seconds: float

    def first(self, count: int) -> "Size":
        """Return the size that a random sample of this many utterances will about have."""
        count = min(count, self.utterances)
        return Size(count, self.seconds * count / self.utterances)


class Corpus:
    """A corpus as all models will read it. `settings` are the overrides that point a run at it."""

    def __init__(self, path: str, overrides: Sequence[str], holdout: float | None = None) -> None:
        raw: dict[str, Any] = _STAND_IN | {"data": {"dataset": "auto", "data_path": path}}
        given = validate_config(raw, overrides, "--override")
        keys = given.data.model_dump(include=_CORPUS_KEYS, exclude_unset=True)
        self.settings = {f"data.{key}": value for key, value in keys.items() if key != "text"}
        self.settings |= {f"data.text.{key}": value for key, value in flatten(keys.get("text", {}))}
        self.settings["seed"], self._raw = given.seed, raw
        if not keys.keys() & {"holdout", "folds"} and (seconds := self._seconds_to_divide()):
            share = np.clip(_WANTED_VALIDATION_SECONDS / seconds, *_HOLDOUT_RANGE).round(2)
            self.settings["data.holdout"] = holdout or float(share)
        self.data = open_data(self._config())
        splits = self.data.utterance_splits("asr.adapt")
        train, validation = splits.usable("train", True), self._validation()
        self.train, self.validation = (
            Size(len(part), float(np.nansum(part.seconds))) for part in (train, validation)
        )
        self.fingerprint = identity.fingerprint(validation.identities)
        sample = (train[n].text for n in range(0, len(train), len(train) // _SAMPLED_TEXTS + 1))
        self.rate = "wer" if has_words(sample) else "cer"
        firsts, counts = np.unique(train.languages, return_index=True, return_counts=True)[1:]
        names = [train[first].language for first in firsts[(-counts).argsort()]]
        self.languages = list(dict.fromkeys(code_of(name) for name in names if name))

    def sampled(self, **counts: int) -> dict[str, Any]:
        """Return the settings under which these splits have at most this many utterances."""
        sizes = {"train": self.train.utterances, "validation": self.validation.utterances}
        lower = {split: count for split, count in counts.items() if count < sizes[split]}
        return self.settings | (self.limited("num_samples", lower) if lower else {})

    def limited(self, key: str, lower: Mapping[str, float]) -> dict[str, Any]:
        """Lower `data.num_samples` or `data.minutes` for some splits, and keep the other limits."""
        given = getattr(config := self.data.config, key) or {}
        if not isinstance(given, dict):
            given = dict.fromkeys(["train", "validation", "test", *config.splits], given)
        return {f"data.{key}": given | dict(lower)}

    def check(self, minutes: float) -> None:
        """Read the audio, or in a large corpus a sample of it. Raise what would stop a training."""
        most = _CHECKED_MINUTES_A_MINUTE * minutes
        sizes = {"train": self.train, "validation": self.validation}
        lower = {split: most for split, size in sizes.items() if size.seconds > 60 * most}
        config = self._config(*as_overrides(self.limited("minutes", lower)))
        by_kind = collections.defaultdict(list)
        for finding in survey(config, ["train", "validation"])[1]:
            if finding.kind not in _UNRELATED_KINDS:
                by_kind[finding.kind].append(finding)
        for kind, (first, *rest) in by_kind.items():
            message = f"{first}" + f" There are {len(rest):,} more like it." * bool(rest)
            if kind in _FATAL_KINDS:
                raise InputError(message)
            if kind not in _HARMLESS_KINDS and config.data.on_error == "stop":
                raise InputError(f"{message}\n--override data.on_error=skip goes on anyway.")
            log.warning(message)
        log.info(
            f"{config.data.data_path} has {describe(self.train)} to train on, and "
            f"{describe(self.validation)} to validate on."
        )

    def _validation(self) -> Split:
        splits = self.data.splits
        return splits.without_repeats(splits.usable("validation"), "validation")

    def _config(self, *more: str) -> Config:
        return parse_config(self._raw, [*as_overrides(self.settings), *more], "--override")

    def _seconds_to_divide(self) -> float | None:
        """Return the training speech's length, if the corpus has no validation split."""
        data = open_data(self._config())
        data.utterance_splits("asr.adapt").subsets.of("train")
        with silenced():  # The holdout that this logs is not the one that will be used.
            seconds = float(data.seconds("train", True).sum())
        return seconds if data.holdout.unit else None


def is_about_corpus(override: str) -> bool:
    """Say whether an override is among a `Corpus`'s settings."""
    section, key, *_ = [*override.partition("=")[0].split("."), ""]
    return section == "seed" or (section == "data" and key in _CORPUS_KEYS)


def describe(size: Size) -> str:
    minutes = size.seconds / 60
    length = f"{minutes:.1f} minutes" if minutes < 180 else f"{minutes / 60:,.0f} hours"
    length = length if minutes >= 1 else f"{size.seconds:.0f} seconds"
    return f"{size.utterances:,} utterances ({length})"
