"""Read every utterance that a config uses, and find what would spoil a run."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asr.config import Config
from asr.data import audio
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.splits import Splits
from asr.data.dataset import explain_unknown
from asr.data.readers.source import MissingSplit
from asr.data.utterance import Utterance
from asr.reporting.corpus import SplitSurvey
from asr.support.errors import Finding, InputError, shortlist
from asr.support.parallel import parallel_map
from asr.tasks import target_fit
from asr.tasks.building import build_task, open_data, resolve
from asr.tasks.task import Task

# Two steps of 16-bit audio. Speech that was recorded far too quietly still peaks well above it.
_SILENCE = 2 / 2**15
_TAG_EFFECTS = {"token": "each one token", "drop": "dropped", "letters": "read as ordinary text"}


class _Decoded(NamedTuple):
    utterance: Utterance
    error: audio.AudioError | None = None
    seconds: float = 0.0
    rate: int = 0
    is_silent: bool = False
    digest: bytes = b""


def survey(config: Config, names: Sequence[str] | None) -> tuple[list[SplitSurvey], list[Finding]]:
    config = resolve(config)
    surveyor, results = _Surveyor(config), []
    splits = surveyor.splits
    for name in names or splits.names():
        surveyor.findings += splits.whole(name).findings
        corpus, result = _used_part(splits, name), SplitSurvey(name)
        for decoded in parallel_map(_decode, corpus, len(corpus), f"Reading {name}"):
            surveyor.inspect(decoded, result)
        result.speakers.discard("")
        if unseen := shortlist(map(repr, sorted(surveyor.unseen)), 20):
            result.notes.append(f"not among the tokens, so they count as errors: {unseen}")
            surveyor.unseen.clear()
        if tags := corpus.tags():
            effect = _TAG_EFFECTS[config.data.text.tags]
            listed = shortlist((f"{tag} x{count:,}" for tag, count in tags.most_common()), 20)
            result.notes.append(f"tags, {effect} (data.text.tags chooses): {listed}")
        results.append(result)
    if not names or "train" in names:
        surveyor.report_partly_shared(_used_part(splits, "train"))
    for name in config.evaluation.validation_sets:
        if not names or name in names:
            with contextlib.suppress(MissingSplit):
                surveyor.findings += filter(None, [splits.model_labels_in(name)])
    return results, list(dict.fromkeys(surveyor.findings))


def _used_part(splits: Splits, name: str) -> Corpus:
    """Return the part of a split that a run uses, with its faulty entries unless it is a sample."""
    if name != "train":
        return splits.selected(name)
    if any(splits.config.limits_of(name)):
        return splits.selected(name, training=True)
    return splits.within_limits(splits.selected(name))


def _decode(utterance: Utterance) -> _Decoded:
    digest, count, lowest, highest = hashlib.blake2b(digest_size=12), 0, np.inf, -np.inf
    try:
        with audio.stream(utterance.audio) as (blocks, rate):
            for block in blocks:
                digest.update(block.tobytes())
                count += len(block)
                lowest, highest = block.min(initial=lowest), block.max(initial=highest)
    except audio.AudioError as error:
        return _Decoded(utterance, error)
    is_silent = highest - lowest <= _SILENCE
    return _Decoded(utterance, None, count / rate, rate, is_silent, digest.digest())


class _Surveyor:
    def __init__(self, config: Config) -> None:
        self.data = data = open_data(config)
        self.splits = data.utterance_splits("asr.check")
        self.findings: list[Finding] = []
        self.unseen: set[str] = set()
        # The split and origin at which each recording and speaker first came.
        self._first: dict[tuple[str, object], tuple[str, str]] = {}
        self._reported: set[tuple[str, object]] = set()
        self.task: Task | None = None
        try:
            self.task = build_task(config, data.tokenizer)
        except InputError as error:  # The audio is still worth checking.
            self.findings.append(Finding("no alphabet", "the config", str(error)))

    def report_partly_shared(self, corpus: Corpus) -> None:
        """Report the training utterances that overlap held-out ones without being the same."""
        for other, is_shared in self.splits.shared_with_held_out(corpus).items():
            for position in (is_shared & ~np.isnan(corpus.seconds)).nonzero()[0].tolist():
                utterance = corpus[position]
                if (f"shared audio in {other}", _decode(utterance).digest) not in self._reported:
                    message = (
                        f"some of the audio of {utterance.id} is in the {other} split too, so "
                        "training leaves it out. Keep it in one of them."
                    )
                    self._report("shared audio", utterance, message)

    def inspect(self, decoded: _Decoded, split: SplitSurvey) -> None:
        utterance = decoded.utterance
        split.utterances += 1
        split.speakers.add(utterance.speaker)
        split.characters.update(utterance.text)
        for character in set(utterance.text) - split.first_seen.keys():
            split.first_seen[character] = utterance.origin
        self._inspect_text(utterance, split.name)
        self._inspect_overlap(decoded, split.name)
        if decoded.error:
            self._report(decoded.error.kind, utterance, str(decoded.error))
            return
        split.seconds.append(decoded.seconds)
        split.rates[decoded.rate] += 1
        if decoded.is_silent and utterance.text:
            message = f"{utterance.audio.source} is silent here. Replace it or remove the entry."
            self._report("silent audio", utterance, message)
        measured = utterance._replace(seconds=decoded.seconds)
        if split.name == "train" and (reason := target_fit.overlength(measured, self.data.config)):
            self._report("overlong audio", utterance, f"{reason}.")
        if self.task and (reason := target_fit.misfit(measured, self.data, self.task)):
            self._report("target too long", utterance, f"{reason}. {self.task.misfit_advice}")

    def _inspect_text(self, utterance: Utterance, split: str) -> None:
        if not utterance.text:
            self._report("empty text", utterance, "its text is empty. Add it or remove the entry.")
        if not self.task:
            return
        tokenizer, config = self.data.tokenizer, self.data.config
        for unit in dict.fromkeys(tokenizer.unknown(utterance.text)):
            if split != "train":
                self.unseen.add(unit)
            elif self._is_new("token", unit):
                self._report("unknown token", utterance, explain_unknown(unit, config))
        for word in utterance.text.split() if tokenizer.lexicon else ():
            if word not in (tokenizer.lexicon or ()) and self._is_new("word", word):
                message = (
                    f"{word!r} is not in {config.lexicon}, so it is spelled by letters. Add it."
                )
                self._report("word missing from the lexicon", utterance, message)

    def _inspect_overlap(self, decoded: _Decoded, split: str) -> None:
        utterance, splits = decoded.utterance, self.splits
        digest = b"" if decoded.is_silent else decoded.digest
        # A corpus of one speaker leaves us no other to hold out.
        is_held_out = split == "validation" and splits.holdout.unit and not splits.config.folds
        speaker = "" if is_held_out else utterance.speaker
        for kind, key, subject in [
            ("shared audio", digest, f"the audio of {utterance.id}"),
            ("shared speaker", speaker, f"the speaker {speaker}"),
        ]:
            other, origin = self._first.setdefault((kind, key), (split, utterance.origin))
            if key and other != split and self._is_new(f"{kind} in {split}", key):
                effect = "which flatters the error rates"
                if kind == "shared audio" and other == "train" and split in splits.held_out:
                    effect = "so training leaves it out"
                message = (
                    f"{subject} is in the {split} split and in {other} ({origin}), {effect}. "
                    "Keep it in one of them."
                )
                self._report(kind, utterance, message)

    def _is_new(self, kind: str, key: object) -> bool:
        is_new = (kind, key) not in self._reported
        self._reported.add((kind, key))
        return is_new

    def _report(self, kind: str, utterance: Utterance, message: str) -> None:
        self.findings.append(Finding(kind, utterance.origin, message))
