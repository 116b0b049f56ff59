"""Turn the `data` section into splits: subsets, a held-out set, mixing and filters."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy import ndarray

from asr.config import DataConfig, EvaluationConfig
from asr.data.corpus import exclusion, holdout, identity
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.everything import read_everything
from asr.data.corpus.holdout import History, Holdout
from asr.data.corpus.subsets import Subsets
from asr.data.readers.source import MissingSplit
from asr.support.errors import Finding, InputError, shortlist
from asr.support.log import log

EVERYTHING = "*"  # The name of the split that joins all the subsets of a corpus.

_MOST_FAULTS_LISTED = 20


def label(split: str) -> str:
    """Return the word that stands before "split" in a message."""
    return "given" if split == EVERYTHING else split


class LostHoldout(InputError):
    """A run's validation set cannot be found in the corpus as it is now."""


class Splits:
    """A job's splits. `evaluation` names those that it scores beside validation and test."""

    def __init__(
        self,
        config: DataConfig,
        module: ModuleType,
        seed: int,
        history: History | None = None,
        evaluation: EvaluationConfig | None = None,
    ) -> None:
        self.config, self.seed = config, seed
        self.history, evaluation = history or History(), evaluation or EvaluationConfig()
        scored = ["test", *evaluation.test_sets]
        if not config.train_on_validation:
            scored = ["validation", *evaluation.validation_sets, *scored]
        # The splits whose audio is never trained on.
        self.held_out = [name for name in dict.fromkeys(scored) if name != "train"]
        self.subsets = Subsets(config, module, self._note)
        self.holdout = Holdout()  # Known once the training or validation split has been read.
        self._notes: set[str] = set()

    def names(self) -> list[str]:
        """List the usual splits that this corpus has, and any others that the config names."""
        self.subsets.of("train")
        names = dict.fromkeys(["validation", "test", *self.config.splits])
        present = [name for name in names if self._if_present(name, self.whole) is not None]
        return list(dict.fromkeys(["train", *present]))

    def whole(self, split: str) -> Corpus:
        """Return every utterance of a split that has a text, usable or not."""
        if split == EVERYTHING:
            corpus, unread = read_everything(Path(self.config.data_path), self.subsets.of)
            if unread:
                self._note(f"Not read: {shortlist(unread)}. --data takes one list too.")
            return corpus
        if split not in ("train", "validation"):
            return self.subsets.of(split)
        given = self._if_present(split, self.subsets.of) if split == "validation" else None
        if given is not None and not self.config.folds:  # It needs no training list.
            return given
        train, validation = self._train_and_validation()
        if split == "validation":
            return validation
        for other in self.config.mix:
            train += self.subsets.of("train", other)
        return train

    def usable(self, split: str, training: bool = False) -> Corpus:
        """Apply `on_error` to the split's faults, and return its selection. It is never empty."""
        self._apply_on_error(split, self.whole(split).findings)
        if split == "validation" and (finding := self.model_labels_in(split)):
            raise InputError(str(finding))
        if not len(corpus := self.selected(split, training)):
            raise InputError(
                f"The {label(split)} split of {self.config.data_path} has no usable utterance. "
                "Run asr.check on this config to see why, or name its files in data.splits."
            )
        return corpus

    def selected(self, split: str, training: bool = False) -> Corpus:
        """Return the utterances of a split that a run scores, or with `training` trains on.

        Evaluation keeps utterances whose audio is unusable, and scores them as all wrong.
        """
        corpus = self.whole(split)
        if split in ("train", EVERYTHING):
            self.subsets.report_unlisted_recordings(self.held_out)
        if split == "train" and self.config.exclude:
            is_excluded, unknown = exclusion.find(corpus, path := Path(self.config.exclude))
            corpus, count = corpus.select(~is_excluded), is_excluded.sum()
            rest = f" It has no {shortlist(unknown)}, which the list names too." if unknown else ""
            self._note(f"{path} leaves out {count:,} utterances of the train split.{rest}")
        elif split in self.held_out:
            corpus = self._without_trained(corpus, split)
        if training:
            corpus = self.without_held_out(corpus.select(~np.isnan(corpus.seconds)))
            corpus = self.within_limits(corpus)
        if (training or split == EVERYTHING) and self.subsets.corrections:
            self._note(self.subsets.corrections.summary())
        return corpus.select(random_subset(corpus.seconds, self.config, split, self.seed))

    def shared_with_held_out(self, corpus: Corpus) -> dict[str, ndarray]:
        """For each held-out split, mark the utterances of `corpus` that share its audio."""
        identities = corpus.identities
        return {
            name: identity.share_audio(identities, held)
            for name, held in self._held_out_identities.items()
        }

    def without_held_out(self, corpus: Corpus) -> Corpus:
        is_kept = np.ones(len(corpus), bool)
        for name, is_shared in self.shared_with_held_out(corpus).items():
            if len(positions := (is_shared & is_kept).nonzero()[0]):
                self._note(
                    f"{len(positions):,} training utterances are left out, since their audio is in "
                    f"the {name} split, such as {corpus[positions[0]].origin}."
                )
            is_kept &= ~is_shared
        if len(corpus) and not is_kept.any():
            raise InputError(
                f"All the training audio of {self.config.data_path} is in its validation or test "
                "split too, and so cannot be trained on. Give those splits other recordings, or "
                "set data.train_on_validation to validate on trained speech."
            )
        return corpus.select(is_kept)

    def were_trained_on(self, corpus: Corpus) -> ndarray:
        """Mark the utterances whose audio the run's weights have trained on."""
        return identity.share_audio(corpus.identities, self.history.trained)

    def check_validation_split(self, split: str) -> None:
        if finding := self.model_labels_in(split):
            raise InputError(str(finding))
        corpus = self.whole(split)
        if split in self.held_out and len(corpus) and self.were_trained_on(corpus).all():
            raise InputError(
                f"These weights have trained on all of the {split} split, such as "
                f"{corpus[0].origin}, so its scores would mean nothing. Validate on other speech, "
                "or set data.train_on_validation."
            )

    def model_labels_in(self, split: str) -> Finding | None:
        corpus = self.whole(split)
        if not len(positions := corpus.model_labelled.nonzero()[0]):
            return None
        message = (
            f"a model labelled it, as it did {len(positions):,} texts of the {label(split)} split "
            "in all. Scores on them measure agreement with that model, and not errors. Add them "
            "to data.mix instead, or correct them with asr.serve --review."
        )
        return Finding("model-labelled", corpus[positions[0]].origin, message)

    def without_repeats(self, corpus: Corpus, split: str) -> Corpus:
        single = corpus.without_repeats()
        if repeats := len(corpus) - len(single):
            self._note(
                f"{repeats:,} entries of the {label(split)} split repeat an earlier one, and "
                "count once."
            )
        return single

    @functools.cached_property
    def _held_out_identities(self) -> dict[str, ndarray]:
        identities = {}
        for name in self.held_out:
            try:
                identities[name] = self.whole(name).identities
            except MissingSplit:
                continue
            except InputError as error:
                if name != "test":
                    raise
                self._note(f"The test split cannot be read, so its audio is not held out: {error}")
        return identities

    def _without_trained(self, corpus: Corpus, split: str) -> Corpus:
        """Drop the utterances that were trained on, unless all were: evaluation reports that."""
        is_trained = self.were_trained_on(corpus)
        if is_trained.all() or not is_trained.any():
            return corpus
        self._note(
            f"{is_trained.sum():,} utterances of the {split} split are left out, since these "
            f"weights have trained on them, such as {corpus[int(is_trained.argmax())].origin}."
        )
        return corpus.select(~is_trained)

    def _if_present(self, split: str, read: Callable[[str], Corpus]) -> Corpus | None:
        """Read a split. Return None if it is missing and the config does not name it."""
        try:
            return read(split)
        except MissingSplit:
            if split in self.config.splits:
                raise
            return None

    def _train_and_validation(self) -> tuple[Corpus, Corpus]:
        config = self.config
        train, validation = (
            self.subsets.of("train"),
            self._if_present("validation", self.subsets.of),
        )
        if validation is not None and not config.folds:
            return train + validation if config.train_on_validation else train, validation
        pool = train if validation is None else train + validation
        if not self.holdout.unit:
            self.holdout = self._choose_holdout(pool)
        held = self.holdout.mask(pool) & ~pool.model_labelled
        if config.folds:
            self._note(
                f"Fold {config.fold} holds out {held.sum():,} utterances, by {self.holdout.unit}."
            )
        elif held.any():
            self._note(
                f"There is no validation split, so {held.sum():,} training utterances are held "
                f"out, by {self.holdout.unit}."
            )
        else:
            self._note("There is no validation split, and too little audio to hold any out.")
        validation = Corpus(pool.indexes, None, pool.positions[held])
        return pool if config.train_on_validation else pool.select(~held), validation

    def _choose_holdout(self, pool: Corpus) -> Holdout:
        if len(pool) and pool.model_labelled.all():
            raise InputError(
                f"A model labelled all of {self.config.data_path}, so none of it can be held out "
                "for validation. Make transcribed speech data.data_path, and add this to data.mix."
            )
        pool = pool.select(~pool.model_labelled)
        config, stored = self.config, self.history.holdout
        fold = (config.fold, config.folds) if config.folds else None
        if isinstance(stored, Holdout):
            if stored.fold != fold or not stored.mask(pool).any():
                raise LostHoldout(
                    f"The utterances that this run validates on are not in {config.data_path}, or "
                    "data.folds or data.fold has changed. A new choice would validate on what the "
                    "run has trained on. Undo that change, add a validation split, or start a "
                    "new run."
                )
            return stored
        if fold:
            held = holdout.fold(pool, *fold)
        else:
            held = (holdout.share_by_position if stored else holdout.share)(pool, config.holdout)
        if stored and not stored.known_ids <= {utterance.id for utterance in pool.select(held)}:
            raise LostHoldout(
                f"{config.data_path} has changed, and this run has not yet stored which utterances "
                "it holds out. Restore it once with the corpus as it was, and change it then."
            )
        if not (stored or fold or config.train_on_validation):
            is_trained = self.were_trained_on(pool)
            if (held & is_trained).any():
                return holdout.untrained(pool, held, is_trained)
        return Holdout.of(pool, held, fold)

    def _apply_on_error(self, split: str, findings: list[Finding]) -> None:
        faults = [finding for finding in findings if finding.kind != "duplicate id"]
        if repeats := [finding for finding in findings if finding.kind == "duplicate id"]:
            self._note(
                f"{len(repeats):,} ids repeat in the {label(split)} split, such as {repeats[0]}"
            )
        if faults and self.config.on_error == "stop":
            more = f"{len(faults) - 1:,} more entries are faulty. " if len(faults) > 1 else ""
            raise InputError(
                f"{faults[0]}\n{more}asr.check lists all faults; data.on_error=skip goes on anyway."
            )
        if faults:
            listed = "".join(f"\n  {fault}" for fault in faults[:_MOST_FAULTS_LISTED])
            rest = "\n  asr.check lists the rest." if len(faults) > _MOST_FAULTS_LISTED else ""
            self._note(
                f"Skipping {len(faults):,} faulty entries of the {label(split)} split:"
                f"{listed}{rest}"
            )

    def within_limits(self, corpus: Corpus) -> Corpus:
        seconds = corpus.seconds
        inside = ~(seconds < self.config.min_duration)  # Unusable audio has no length to judge.
        inside &= ~(seconds > (self.config.max_duration or np.inf))
        if outside := (~inside).nonzero()[0].tolist():
            self._note(
                f"data.min_duration and data.max_duration leave out {len(outside):,} training "
                f"utterances, such as {shortlist(corpus[i].id for i in outside[:5])}."
            )
        return corpus.select(inside)

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            log.info(message)


def random_subset(seconds: ndarray, config: DataConfig, split: str, seed: int) -> ndarray:
    """Mark the utterances that the config's limits leave of a split. A higher limit only adds."""
    count, minutes = config.limits_of(split)
    if not (len(seconds) and (count or minutes)):
        return np.ones(len(seconds), bool)
    ranks = np.random.default_rng(seed).permutation(len(seconds))
    totals = np.nan_to_num(seconds)[ranks.argsort()].cumsum()
    fitting = totals.searchsorted(60 * (minutes or np.inf), "right")
    return ranks < min(count or np.inf, max(fitting, 1))
