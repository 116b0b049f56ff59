"""Decide which state a run starts from, and refuse a config that cannot continue it."""

import collections
import contextlib
import json
import math
from pathlib import Path
from typing import Any

from asr.config import Config
from asr.config.data import SPLIT_SELECTION_KEYS
from asr.config.load import differ_in, differences
from asr.criteria.registry import criterion_entry
from asr.data.batching.loader import Outage, is_outage
from asr.data.corpus import identity
from asr.data.dataset import Data
from asr.data.epochs import plan_updates, training_examples
from asr.models.registry import model_entry
from asr.runs import checkpoints, training_text
from asr.runs.folder import REASSURANCE, RunFolder
from asr.runs.outputs import check_outputs
from asr.runs.progress import Progress
from asr.runs.run import Run
from asr.runs.scores import RunScores, save_best_validation
from asr.runs.weights import load_weights, read_weights, share_encoder, write_encoder, write_start
from asr.support.errors import InputError, shortlist
from asr.support.files import write_atomically, writing
from asr.support.log import log
from asr.tasks.task import Task
from asr.text import Preprocessor, normalise

State = dict[str, Any]

# Changing one of these keys makes the weights meaningless, even if their shapes stay the same.
_FIXED = (
    "model_type",
    "criterion_type",
    "data.num_features",
    "data.centre_bins",
    "data.sherpa_features",
    "data.sample_rate",
    "data.num_pieces",
    "data.piece_algorithm",
    "model.",
    "criterion.",
)
_SPELLING_KEYS = (
    "data.tokens",
    "data.lexicon",
    "data.prepend_wordsep",
    "data.append_wordsep",
    "data.text.",
)


class Start:
    """The state that training starts from. Only `clear` and `commit` change the folder."""

    def __init__(self, run: Run, data: Data, task: Task) -> None:
        self.run, self.data, self.task = run, data, task
        self.folder, self.config = run.folder, run.config
        self.state: State = {
            "weights": task.state_dict(),
            "best_weights": None,
            "optimizer": {},
            "progress": Progress().state_dict(),
        }
        self._source: Path | None = None
        self._is_new = True
        self._aside: dict[str, list[Path]] = collections.defaultdict(list)  # Files by reason.
        self.has_other_best = False  # True if the folder's best weights are not the checkpoint's.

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
            self._aside["replaced"] = folder.rewritten()
            left_by_a_kill = folder.encoder, folder.start
            others = [path for path in self._aside["replaced"] if path not in left_by_a_kill]
            check_outputs(others, overwrite=mode == "overwrite")
        self._check_audio_is_there()

    def clear(self) -> None:
        """Set aside what the start displaces."""
        folder = self.folder
        if "overwritten" in self._aside:
            backup = folder.set_aside(folder.description(), "overwritten", copy=True)
            for path in self._aside.pop("overwritten"):
                path.rename(backup / path.name)
            log.info(f"The run that was in {folder.path} is now in {backup}.")
        for reason in ("replaced", "damaged", "imported"):
            self._set_aside(reason)

    def commit(self, init_from: Path | None = None) -> Path:
        """Make the start the folder's newest checkpoint, and return its path."""
        folder = self.folder
        self.state = describe(self.config, self.data) | self.state
        with writing(folder.checkpoints):
            if self._is_new and (frozen := self._frozen_encoder()):
                parent = init_from and RunFolder.of(init_from)
                if not (parent and share_encoder(folder, parent, frozen, self.task)):
                    write_encoder(folder, frozen)
            if self._is_new and (init_from or model_entry(self.config).has_published_head()):
                write_start(folder, self.state["weights"])
                self.state["best_weights"] = self.state["weights"]
            source = self._source or checkpoints.publish(folder, self.state)
        self._set_aside("rewound")  # Only now, so that the folder is never without a checkpoint.
        self.has_other_best = checkpoints.has_other_best(folder, self.state)
        if self._aside["rewound"] or self._aside["damaged"]:
            # The best weights may stay the best, while their record goes with the later epochs.
            with contextlib.suppress(InputError):
                if (best := RunScores(folder).validation()) and "weights" in best:
                    save_best_validation(folder, best["weights"], best["validation"], best["data"])
        with writing(folder.path, REASSURANCE):  # The last run may have been cut off anywhere.
            checkpoints.derive_weights(folder, self.state, with_best=not self.has_other_best)
            write_atomically(folder.metrics, "".join(self.state["progress"]["records"]))
        return source

    def _frozen_encoder(self) -> State:
        entry = model_entry(self.config)
        is_pretrained = bool(entry.raw_audio())
        fixed = {name for name, weight in self.task.named_parameters() if not weight.requires_grad}
        return {
            name: tensor
            for name, tensor in self.state["weights"].items()
            if entry.schedule_of(name.removeprefix("model."))[1] == math.inf
            or (name in fixed and name.startswith("model.encoder.") and is_pretrained)
        }

    def _set_aside(self, reason: str) -> None:
        if paths := self._aside[reason]:
            backup = self.folder.set_aside(paths, reason, copy=reason == "imported")
            log.info(f"{shortlist(path.name for path in paths)}: kept in {backup}.")

    def _check_audio_is_there(self) -> None:
        """Refuse to start in an outage, which a folder's listing or `skip` would hide."""
        before = self.state.get("audio", {})
        counts = self.data.count_audio(["train", *self.config.evaluation.validation_sets])
        for split, (absent, total) in counts.items():
            absent_before, total_before = before.get(split, (absent, total))
            if absent == total or is_outage(absent - absent_before, total):
                raise Outage(
                    f"The audio of {absent:,} of the {total:,} {split} utterances is missing or "
                    "cannot be read. Make it available again, or take its entries off the list."
                )
            if total < total_before / 2 and not self._chooses_other_data():
                raise Outage(
                    f"The {split} split has shrunk from {total_before:,} to {total:,} utterances. "
                    "Make the rest available again. To go on with what is left, start a new run "
                    "with --init_from this one."
                )
            if is_outage(total_before - total, total_before):
                log.warning(
                    f"The {split} split has shrunk from {total_before} to {total} utterances."
                )

    def _chooses_other_data(self) -> bool:
        keys = (*SPLIT_SELECTION_KEYS, "mix", "train_on_validation")
        return differ_in(keys, checkpoints.config_of(self.state).data, self.config.data)

    def _restore(self, last_epoch: int | None) -> None:
        if not (paths := checkpoints.newest_first(self.folder)):
            self._import_weights(last_epoch or 0)
            return
        epochs = {path: checkpoints.epoch_and_updates(path)[0] for path in paths}
        # An epoch's own checkpoint is the first that counts it as complete.
        first = next((path for path in reversed(paths) if epochs[path] == last_epoch), None)
        if first and self._verified_position(first) == 0:
            self._load(first)
            self._aside["rewound"] = paths[: paths.index(first)]
            log.info(f"Continuing after epoch {last_epoch} from its checkpoint {first}.")
            return
        damaged = self._aside["damaged"]
        whole = (p for p in paths if p not in damaged and self._verified_position(p) is not None)
        if not (newest := next(whole, None)):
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
        later = [path for path in paths if epochs[path] >= last_epoch and path not in damaged]
        per_epoch = len(plan_updates(self.data, self.config, last_epoch))
        trained_with = checkpoints.config_of(self.state)
        self.state["progress"] = progress.rewound(last_epoch, per_epoch, trained_with).state_dict()
        self._aside["rewound"], self._source = later, None

    def _verified_position(self, checkpoint: Path) -> int | None:
        try:
            return checkpoints.verify(checkpoint)
        except checkpoints.Damaged as damage:
            log.warning(f"The checkpoint {checkpoint} is damaged ({damage}), and is passed over.")
            self._aside["damaged"].append(checkpoint)
            return None

    def _load(self, checkpoint: Path) -> None:
        self.state, self._source = checkpoints.load(checkpoint), checkpoint
        saved = checkpoints.config_of(self.state, str(checkpoint))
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
        old, new = self.state["tokens"], self.data.tokenizer.tokens
        tokenizer = None
        with contextlib.suppress(InputError):  # A checkpoint and the user's config are enough.
            tokenizer = self.run.stored_tokenizer
        advice = self._spelling_advice(saved, changes, tokenizer)
        if old != new:
            which = shortlist(map(repr, sorted(set(old) ^ set(new)))) or "their order"
            raise InputError(
                f"The tokens differ from those of {checkpoint} ({which}), so its weights would "
                f"mean nothing. {advice}"
            )
        if tokenizer and (change := self._first_respelling(tokenizer)):
            raise InputError(
                f"This config spells targets in another way than {checkpoint}: {change}. {advice}"
            )
        load_weights(self.task, self.state["weights"], checkpoint)
        if lines:
            log.info("\n".join(["The config has changed:", *lines.values()]))

    def _import_weights(self, last_epoch: int) -> None:
        """Start from a folder that has only weights, as gtn_applications leaves it."""
        folder = self.folder
        if not folder.weights().exists():
            raise InputError(
                f"{folder} has no checkpoint to restore. Check --checkpoint_path, or use --resume "
                "to start afresh when there is none."
            )
        for best, key in [(True, "best_weights"), (False, "weights")]:
            if folder.weights(best=best).exists():
                self.state[key] = read_weights(folder, best)
                load_weights(self.task, self.state[key], folder.weights(best=best))
        self.state["best_weights"] = self.state["best_weights"] or self.state["weights"]
        per_epoch = len(plan_updates(self.data, self.config, last_epoch))
        self.state["progress"] = Progress(last_epoch, updates=last_epoch * per_epoch).state_dict()
        self._aside["imported"] = [file for file in self.folder.results() if file.is_file()]
        log.info(
            f"{folder} has weights alone, so the last weights continue with the schedule set to "
            f"epoch {last_epoch}."
        )

    def _first_respelling(self, old: Preprocessor) -> str | None:
        """Describe the first training word that the config spells differently from `old`."""
        words: dict[str, int] = {}
        with contextlib.suppress(InputError):
            words = training_text.load(self.folder).counts
        tokenizers = old, self.data.tokenizer
        for word in words or training_text.survey(self.data).counts:
            before, after = (t.spell(normalise(word, t.text_config)) for t in tokenizers)
            if before != after:
                return f"{word!r} was `{' '.join(before)}`, and would be `{' '.join(after)}`"
        return None

    def _spelling_advice(self, saved: Config, changes: State, old: Preprocessor | None) -> str:
        folder = self.folder
        undo = {key: changes[key][0] for key in changes if key.startswith(_SPELLING_KEYS)}
        # A plain list of tokens says neither how pieces are chosen nor which tokens share an index.
        if old and old.pieces:
            undo["data.tokens"] = str(folder.pieces)
        elif old and saved.data.tokens and set(old.aliases.values()) - {old.wordsep}:
            undo["data.tokens"] = saved.data.tokens
        else:
            undo["data.tokens"] = str(folder.tokens)
        if old and old.lexicon:
            undo["data.lexicon"] = str(folder.lexicon)
        steps = [f"{k} to {v if isinstance(v, str) else json.dumps(v)}" for k, v in undo.items()]
        return (
            f"Set {' and '.join(steps)}, and undo any edit to those files. To change the tokens, "
            f"start a new run with --init_from {folder}."
        )


def describe(config: Config, data: Data) -> State:
    """Return what a checkpoint records of its config and data, for a later start to compare."""
    optim = config.optim
    examples = training_examples(data, config)
    spans_shards = examples.shards is not None
    return {
        "config": config.model_dump(),
        "tokens": data.tokenizer.tokens,
        "text": config.data.text.stored(),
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
            *(["windows", *data.window_plan] if data.window_plan else []),
        ],
        "order": identity.fingerprint(data.identities("train", not config.debug.overfit), True),
        "audio": data.count_audio(["train", *config.evaluation.validation_sets]),
    }


def has_same_batches(stored: State, description: State) -> bool:
    """Say whether a checkpoint's position in its epoch still means the same utterances."""
    return all(
        stored.get(key, description[key]) == description[key] for key in ("batches", "order")
    )
