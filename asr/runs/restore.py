"""Decide which state a run starts from, and refuse a config that cannot continue it."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from asr.config import Config
from asr.config.data import CHOOSING_KEYS
from asr.config.earlier import as_the_run_had
from asr.config.load import differ_in, differences
from asr.criteria.registry import criterion_entry
from asr.data.corpus import identity
from asr.data.dataset import Data
from asr.data.epochs import plan_updates, training_examples
from asr.models.registry import model_entry
from asr.runs import checkpoints, spelling_check
from asr.runs.outputs import check_outputs
from asr.runs.progress import Progress
from asr.runs.results.scores import RunScores, keep_validation
from asr.runs.run_folder import RunFolder
from asr.runs.weights import encoder_path, load_weights, read_weights, weights_path, write_encoder
from asr.support.errors import InputError, shortlist
from asr.support.files import writing
from asr.support.log import log
from asr.system.config import parse_config
from asr.system.feeding import Outage, is_outage
from asr.system.system import System

State = dict[str, Any]

# Changing these leaves the shapes alone, or may, and still makes the weights meaningless.
_FIXED = (
    "model_type",
    "criterion_type",
    "data.num_features",
    "data.centre_bins",
    "data.sample_rate",
    "data.num_pieces",
    "data.piece_algorithm",
    "model.",
    "criterion.",
)
# What a new run writes beside its description, and a folder without a run may hold all the same.
_REWRITTEN = (
    "metrics.jsonl",
    "provenance.json",
    "worst.json",
    "encoder.checkpoint",
    "criterion.checkpoint",
    "criterion.checkpoint.best",
)


class Start:
    """Reads and checks all that a start needs. Only `clear` and `commit` change the folder."""

    def __init__(self, folder: RunFolder, config: Config, data: Data, system: System) -> None:
        self.folder, self.config, self.data, self.system = folder, config, data, system
        self.state: State = {
            "weights": system.state_dict(),
            "best_weights": None,
            "optimizer": {},
            "progress": Progress().state_dict(),
        }
        self._source: Path | None = None
        self._is_new = True
        self._aside: dict[str, list[Path]] = {}
        self.has_other_best = False  # Whether the folder's best weights are not the checkpoint's.

    def choose(self, mode: str, last_epoch: int | None) -> None:
        folder = self.folder
        if mode == "restore" or (mode == "resume" and folder.holds_a_run()):
            self._is_new = False
            self._restore(last_epoch)
        elif last_epoch:
            raise InputError("--last_epoch needs --restore, and a run to continue.")
        elif folder.holds_a_run() and mode != "overwrite":
            raise InputError(
                f"{folder.path} already holds a run. Continue it with --restore, start afresh with "
                "--overwrite, or choose another --checkpoint_path."
            )
        elif folder.holds_a_run():
            self._aside["overwritten"] = folder.results()
        else:
            found = [folder.path / name for name in _REWRITTEN]
            self._aside["replaced"] = [path for path in found if path.exists()]
            # A start that was killed may have left its encoder.
            others = [path for path in found if path != encoder_path(folder.path)]
            check_outputs(others, overwrite=mode == "overwrite")
        self._check_audio_is_there()

    def clear(self) -> None:
        """Set aside what the start displaces."""
        folder = self.folder
        if "overwritten" in self._aside:
            place = folder.set_aside(folder.description(), "overwritten", copy=True)
            for path in self._aside.pop("overwritten"):
                path.rename(place / path.name)
            log.info(f"The run that was in {folder.path} is now in {place}.")
        for reason in ("replaced", "damaged", "imported"):
            self._set_aside(reason)

    def commit(self) -> Path:
        """Make the start the folder's newest checkpoint, and return that."""
        folder = self.folder
        self.state = describe(self.config, self.data) | self.state
        with writing(folder.checkpoints):
            if self._is_new and (frozen := self._frozen_encoder()):
                write_encoder(folder.path, frozen)
            source = self._source or checkpoints.publish(folder.checkpoints, self.state)
        self._set_aside("rewound")  # Only now, so that the folder is never without a checkpoint.
        self.has_other_best = folder.has_other_best(self.state)
        if self._aside.get("rewound") or self._aside.get("damaged"):
            _keep_score_of_best(folder.path)
        folder.rewind_to(self.state, with_best=not self.has_other_best)
        return source

    def _frozen_encoder(self) -> State:
        entry = model_entry(self.config)
        return {
            name: tensor
            for name, tensor in self.state["weights"].items()
            if entry.schedule_of(name.removeprefix("model."))[1] == math.inf
        }

    def _set_aside(self, reason: str) -> None:
        if paths := self._aside.get(reason):
            place = self.folder.set_aside(paths, reason, copy=reason == "imported")
            log.info(f"{shortlist(path.name for path in paths)}: kept in {place}.")

    def _check_audio_is_there(self) -> None:
        """A start during an outage would go on with what is left of a folder, or under `skip`."""
        before = self.state.get("audio", {})
        for split, (absent, total) in _count_audio(self.config, self.data).items():
            absent_before, total_before = before.get(split, (absent, total))
            if absent == total or is_outage(absent - absent_before, total):
                raise Outage(
                    f"The audio of {absent:,} of the {total:,} {split} utterances is missing or "
                    "cannot be read. Make it available again, or take its entries off the list."
                )
            if total < total_before / 2 and not self._names_other_data():
                raise Outage(
                    f"The {split} split has shrunk from {total_before:,} to {total:,} utterances. "
                    "Make the rest available again. To go on with what is left, start a new run "
                    "with --init_from this one."
                )
            if is_outage(total_before - total, total_before):
                log.warning(
                    f"The {split} split has shrunk from {total_before} to {total} utterances."
                )

    def _names_other_data(self) -> bool:
        keys = (*CHOOSING_KEYS, "mix", "train_on_validation")
        return differ_in(keys, parse_config(self.state["config"]).data, self.config.data)

    def _restore(self, last_epoch: int | None) -> None:
        found = checkpoints.newest_first(self.folder.checkpoints)
        if not found:
            self._import_weights(last_epoch or 0)
            return
        if last_epoch is not None:
            kept = [path for path in found if checkpoints.place_of(path)[0] == last_epoch]
            # An epoch's own checkpoint is the first that counts it as complete.
            if kept and (manifest := self._verified(kept[-1])) and manifest["position"] == 0:
                self._load(kept[-1])
                self._aside["rewound"] = found[: found.index(kept[-1])]
                log.info(f"Continuing after epoch {last_epoch} from its checkpoint {kept[-1]}.")
                return
        damaged = self._aside.setdefault("damaged", [])
        newest = next((p for p in found if p not in damaged and self._verified(p)), None)
        if newest is None:
            raise InputError(
                f"Every checkpoint in {self.folder.checkpoints} is damaged. To go on from "
                "model.checkpoint alone, move that folder away and pass --restore --last_epoch N."
            )
        self._load(newest)
        progress = Progress.from_state_dict(self.state["progress"])
        if last_epoch is None:
            log.info(
                f"Continuing from {newest}: {progress.epoch} epochs and {progress.updates} updates "
                "are done."
            )
            return
        if last_epoch > progress.epoch:
            raise InputError(
                f"--last_epoch is {last_epoch}, and the run in {self.folder.path} has "
                f"{progress.epoch} complete epochs. Lower it, or leave it out."
            )
        log.info(
            f"No checkpoint of epoch {last_epoch} is kept, so the last weights ({newest}) continue "
            "with the schedule set to that epoch."
        )
        later = [p for p in found if checkpoints.place_of(p)[0] >= last_epoch and p not in damaged]
        per_epoch = len(plan_updates(self.data, self.config, last_epoch))
        trained_with = parse_config(self.state["config"])
        self.state["progress"] = progress.rewound(last_epoch, per_epoch, trained_with).state_dict()
        self._aside["rewound"], self._source = later, None

    def _verified(self, checkpoint: Path) -> dict[str, Any] | None:
        try:
            return checkpoints.verify(checkpoint)
        except checkpoints.Damaged as damage:
            log.warning(f"The checkpoint {checkpoint} is damaged ({damage}), and is passed over.")
            self._aside.setdefault("damaged", []).append(checkpoint)
            return None

    def _load(self, checkpoint: Path) -> None:
        self.state, self._source = checkpoints.load(checkpoint), checkpoint
        # Parsed again, a config from an earlier release gains the defaults of later keys.
        saved = parse_config(self.state["config"], source=str(checkpoint))
        saved = as_the_run_had(saved, self.state["config"])
        changes = differences(saved.model_dump(), self.config.model_dump())
        lines = {k: f"  {k}: {json.dumps(a)} -> {json.dumps(b)}" for k, (a, b) in changes.items()}
        entries = {"model": model_entry(self.config), "criterion": criterion_entry(self.config)}
        free = [
            f"{name}.{key}" for name, entry in entries.items() for key in entry.changeable_keys()
        ]
        if fatal := [lines[key] for key in lines if key.startswith(_FIXED) and key not in free]:
            raise InputError(
                f"The checkpoint {checkpoint} was trained with a model of another shape:\n"
                + "\n".join(fatal)
                + "\nUndo that change, or start a new run in another --checkpoint_path."
            )
        old, new = self.state["tokens"], self.data.preprocessor.tokens
        spelling = spelling_check.stored_preprocessor(self.folder.path)
        advice = spelling_check.advice(self.folder.path, saved, self.config, spelling)
        if old != new:
            which = shortlist(map(repr, sorted(set(old) ^ set(new)))) or "their order"
            raise InputError(
                f"The tokens differ from those of {checkpoint} ({which}), so its weights would "
                f"mean nothing. {advice}"
            )
        change = spelling and spelling_check.first_change(self.folder.path, spelling, self.data)
        if change:
            raise InputError(
                f"This config spells targets in another way than {checkpoint}: {change}. {advice}"
            )
        load_weights(self.system, self.state["weights"], checkpoint)
        if lines:
            log.info("\n".join(["The config has changed:", *lines.values()]))

    def _import_weights(self, last_epoch: int) -> None:
        """Start from a folder that has only weights, as gtn_applications leaves it."""
        path = self.folder.path
        if not weights_path(path).exists():
            raise InputError(
                f"{path} has no checkpoint to restore. Check --checkpoint_path, or use --resume to "
                "start afresh when there is none."
            )
        for best, key in [(True, "best_weights"), (False, "weights")]:
            if weights_path(path, best=best).exists():
                self.state[key] = read_weights(path, best)
                load_weights(self.system, self.state[key], weights_path(path, best=best))
        per_epoch = len(plan_updates(self.data, self.config, last_epoch))
        self.state["progress"] = Progress(last_epoch, updates=last_epoch * per_epoch).state_dict()
        self._aside["imported"] = [file for file in self.folder.results() if file.is_file()]
        log.info(
            f"{path} has weights alone, so the last weights continue with the schedule set to "
            f"epoch {last_epoch}."
        )


def _keep_score_of_best(run: Path) -> None:
    """The best weights may stay the best, while their record goes with the later epochs."""
    with contextlib.suppress(InputError):
        if (found := RunScores(run).validation()) and "weights" in found:
            keep_validation(run, found["weights"], found["validation"], found["data"])


def describe(config: Config, data: Data) -> State:
    """What a checkpoint says of its run, for a later start to compare."""
    optim = config.optim
    examples = training_examples(data, config)
    spans_shards = examples.shards is not None and config.data.fill_batches
    return {
        "config": config.model_dump(),
        "tokens": data.preprocessor.tokens,
        # A position in the epoch means the same only while all of these do.
        "batches": [
            examples.fingerprint,
            config.seed,
            optim.batch_size,
            optim.batch_seconds,
            optim.accumulate,
            *([config.debug.overfit] if config.debug.overfit else []),
            *(["filled"] if spans_shards else []),
            *(["in windows"] if spans_shards and examples.row_groups is not None else []),
            *(["varied"] if examples.copies else []),
            *(["joined", joining] if (joining := config.data.augment.join_probability) else []),
        ],
        "order": identity.fingerprint(data.identities("train", not config.debug.overfit), True),
        "audio": _count_audio(config, data),
    }


def has_same_batches(stored: State, description: State) -> bool:
    """Whether a checkpoint's position in its epoch still means the same utterances."""
    return all(
        stored.get(key, description[key]) == description[key] for key in ("batches", "order")
    )


def _count_audio(config: Config, data: Data) -> dict[str, tuple[int, int]]:
    """For each split that the run learns from, its utterances without audio, and all of them."""
    if not data.splits:
        return {}
    corpora = {
        name: data.splits.whole(name) for name in ["train", *config.evaluation.validation_sets]
    }
    # A large mix would hide the loss of a small corpus.
    for corpus in (config.data, *config.data.mix) if config.data.mix else ():
        corpora[f"train ({corpus.data_path})"] = data.splits.subsets.of("train", corpus)
    return {
        name: (int(np.isnan(corpus.seconds).sum()), len(corpus)) for name, corpus in corpora.items()
    }
