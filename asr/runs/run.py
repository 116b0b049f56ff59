"""Open a run. Code that the run's config names is imported only if the user trusts it."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from numpy import ndarray

from asr.config import Config, DecodeConfig, TextConfig
from asr.config.data import SPLIT_SELECTION_KEYS
from asr.config.load import differ_in, overrides_for_other_data, read_config
from asr.config.section import Plugin
from asr.criteria.registry import criterion_entry
from asr.data.batching.plan import window_seconds_for
from asr.data.cache import cache_root
from asr.data.corpus.holdout import History
from asr.data.corpus.splits import LostHoldout
from asr.data.dataset import Data
from asr.data.hashing import digest
from asr.data.protocol import open_dataset
from asr.data.readers.source import MissingSplit
from asr.models.registry import model_entry
from asr.runs import checkpoints, lineage, migrate, training_text, tuned
from asr.runs.folder import RunFolder
from asr.runs.weights import load_weights, read_weights
from asr.support.errors import InputError
from asr.support.log import log, silenced
from asr.tasks.building import build_task, open_data, parse_config, resolve
from asr.tasks.task import Task, Weights, make_frontend
from asr.text import Preprocessor
from asr.text.loading import load_tokenizer

DATA_ADVICE = "To score all of another corpus, give it as --data."


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a user's config, a bundled recipe or a run's own config, which is migrated."""
    raw, source = read_config(path)
    has_version = isinstance(raw, dict) and "version" in raw
    is_stored = RunFolder(Path(source).parent).stores_config_in(Path(source))
    if has_version or is_stored:
        raw = migrate.config(raw, source)
    return parse_config(raw, overrides, source, is_stored and not has_version)


class Run:
    """A run folder with a config. Each part is read when it is first asked for."""

    def __init__(self, path: Path, config: Config, overrides: Sequence[str] = ()) -> None:
        self.folder, self.config, self._overrides = RunFolder(path), config, overrides
        self.is_new_corpus = False  # True if `--data` has replaced the run's corpus.
        self._distrusted: Config | None = None  # The stored config, unless the user trusts it.

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        *,
        config: str | None = None,
        trust_code: bool = False,
        data: str | None = None,
    ) -> Self:
        """Open a trained run under its own config or a given one, which the user then trusts."""
        folder = RunFolder(Path(path))
        if not folder.path.is_dir():
            raise InputError(f"The run folder {folder} does not exist. Check --checkpoint_path.")
        if not (config or folder.config.exists()):
            raise InputError(f"{folder} has no config.json. Give the run's config with --config.")
        overrides = [*([] if data is None else overrides_for_other_data(data)), *overrides]
        run = cls(folder.path, load_config(config or folder.config, overrides), overrides)
        run.is_new_corpus = data is not None
        if not (config or trust_code):
            run._distrusted = load_config(folder.config)
            run._refuse_code(plugins_of(run.config), plugins_of(run._distrusted))
        run.config = run.continued_config(run.config).without_feature_cache()
        return run

    def continued_config(self, config: Config) -> Config:
        """Fill a config with what this run fixed at its start: its architecture and text rules."""
        config = resolve(config, self.stored_config)
        rules = None
        with contextlib.suppress(InputError):  # A checkpoint is enough to continue from.
            rules = self.stored_tokenizer.text_config if self.stored_tokenizer else None
        if not rules and (state := self._newest_state()):
            rules = TextConfig.from_stored(state["text"])
        if not rules:
            return config
        text = config.data.text
        tags = text.tags if "tags" in text.model_fields_set else rules.tags
        text = TextConfig.from_stored(text.stored() | {"tags": tags, "version": rules.version})
        return config.model_copy(update={"data": config.data.model_copy(update={"text": text})})

    @functools.cached_property
    def stored_tokenizer(self) -> Preprocessor | None:
        """The tokeniser in the folder. A folder from gtn_applications has none."""
        return load_tokenizer(self.folder.path) if self.folder.tokenizer.exists() else None

    @property
    def tokenizer(self) -> Preprocessor:
        return self.stored_tokenizer or self.data.tokenizer

    @functools.cached_property
    def text(self) -> training_text.TrainingText:
        return training_text.load(self.folder)

    @property
    def window_seconds(self) -> float:
        return window_seconds_for(make_frontend(self.config), self.text.longest_seconds)

    @functools.cached_property
    def tuned_search(self) -> DecodeConfig | None:
        """The run's tuned search with the overrides applied, or None if they name another LM."""
        return tuned.load_search(self.folder, self.config.decode, self._overrides)

    @property
    def search_settings(self) -> DecodeConfig:
        return self.tuned_search or self.config.decode

    def weights(self, best: bool = True) -> tuple[Weights, Path]:
        """Return the best weights if `best` and they exist, else the last, and the model's file."""
        folder = self.folder
        if best and not folder.weights(best=True).exists() and folder.weights().exists():
            log.info(f"{folder} has no best weights yet, so the last ones are used.")
            best = False
        return read_weights(folder, best), folder.weights(best=best)

    def task(self, weights: Weights, origin: Path) -> Task:
        """Build the task with these weights, on the host and in evaluation mode."""
        task = build_task(self.config, self.tokenizer)
        load_weights(task, weights, origin)
        return task.eval()

    @functools.cached_property
    def history(self) -> History:
        """The run's holdout, and the audio that its weights and their ancestors have trained on."""
        holdout = lineage.read_holdout(self.folder)
        with contextlib.suppress(InputError):  # A run need not have its corpus.
            if _lacks_trained_file(self.folder):
                return History(holdout, _training_split(self.folder))
        return History(holdout, lineage.read_trained(self.folder))

    @functools.cached_property
    def data(self) -> Data:
        if self.is_new_corpus and not (self.stored_tokenizer or self.config.data.tokens):
            raise InputError(
                f"{self.folder} does not store its tokens, and another corpus would give others. "
                "Set data.tokens to a file that lists them."
            )
        return open_data(self._config_for_data(), self.stored_tokenizer, self.history)

    def open_split(self, split: str) -> None:
        """Read a split that is to be scored, so that a fault in it shows before any work."""
        try:
            self.data.examples(split)
        except MissingSplit as error:
            advice = "Leave --split out to score all." if self.is_new_corpus else DATA_ADVICE
            raise InputError(f"{error} {advice}") from None
        except LostHoldout:
            if not self.is_other_data(split):
                raise
            self.history = self.history._replace(holdout=None)  # That corpus gets its own holdout.
            del self.data
            self.data.examples(split)

    def is_other_data(self, split: str) -> bool:
        """Say whether the flags or the config choose other utterances than the run's own."""
        if self.is_new_corpus or "/" in split:
            return True
        stored = self.stored_config
        return bool(stored and differ_in(SPLIT_SELECTION_KEYS, stored.data, self.config.data))

    def scoring_config(self) -> Config:
        """Return the config without the stored metrics, which are code, unless they are trusted."""
        evaluation = self.config.evaluation
        stored = self._distrusted.evaluation.metrics.values() if self._distrusted else ()
        metrics = {name: code for name, code in evaluation.metrics.items() if code not in stored}
        if metrics != evaluation.metrics:
            log.info("The run's own metrics are code, so they are left out without --trust_code.")
        evaluation = evaluation.model_copy(update={"metrics": metrics})
        return self.config.model_copy(update={"evaluation": evaluation})

    def remember_trust(self) -> None:
        """Record that this user trusts the config's data code and cache for this folder."""
        if _data_code(self.config) or self.config.data.cache_dir:
            with contextlib.suppress(OSError):
                self._trust_note(self.config).parent.mkdir(parents=True, exist_ok=True)
                self._trust_note(self.config).touch()

    @functools.cached_property
    def stored_config(self) -> Config | None:
        with contextlib.suppress(InputError):
            return load_config(self.folder.config)
        state = self._newest_state()
        return state and checkpoints.config_of(state)

    def _newest_state(self) -> Any:
        for checkpoint in checkpoints.newest_first(self.folder):
            with contextlib.suppress(InputError):
                return checkpoints.load(checkpoint)
        return None

    def _config_for_data(self) -> Config:
        config, stored = self.config, self._distrusted
        if not stored or self._trust_note(stored).exists():
            return config
        self._refuse_code(_data_code(config), _data_code(stored))
        if config.data.cache_dir != stored.data.cache_dir:
            return config
        data = config.data.model_copy(update={"cache_dir": None})  # An index can hold commands.
        return config.model_copy(update={"data": data})

    def _refuse_code(self, needed: list[str], stored: list[str]) -> None:
        """Refuse the code that the stored config names. An override is the user's own choice."""
        if named := [code for code in needed if code in stored]:
            raise InputError(
                f"{self.folder.config} asks to run code: {', '.join(named)}. If you trust it, "
                "pass --trust_code (trust_code=True in Python)."
            )

    def _trust_note(self, config: Config) -> Path:
        # Not under data.cache_dir, which a stranger's config could point into its own folder.
        name = digest(str(self.folder.path.resolve()), _data_code(config), config.data.cache_dir)
        return cache_root(None) / "trusted" / name


def inherited_history(source: Path) -> History:
    """Return the history of a new run that starts from this run folder, or from a file in one."""
    folder = RunFolder.of(source)
    if _lacks_trained_file(folder):
        try:
            return History(None, _training_split(folder))
        except InputError as error:
            log.warning(
                f"{folder} does not list what it has trained on, and its corpus cannot be read. "
                f"Take care that this run validates on other speech. {error}"
            )
    return History(None, lineage.read_trained(folder))


def _lacks_trained_file(folder: RunFolder) -> bool:
    if folder.trained.exists() or not folder.config.exists():
        return False
    return folder.metrics.exists() or bool(training_text.load(folder).counts)


def _training_split(folder: RunFolder) -> ndarray:
    """Return the identities of the whole training split, for a run without `trained.npz`."""
    with silenced():  # The split column is ignored, since the run may have trained on any row.
        config = Run.open(folder.path, ['data.columns.split=""'])._config_for_data()
        if not Path(config.data.data_path).exists():  # Or a module might make it anew.
            raise InputError(f"{config.data.data_path} does not exist.")
        data = open_dataset(config.data, config.seed, history=History(lineage.read_holdout(folder)))
        return data.utterance_splits("Listing it").selected("train").identities


def plugins_of(config: Config) -> list[str]:
    entries = model_entry(config), criterion_entry(config)
    return [entry.reference for entry in entries if isinstance(entry, Plugin)]


def _data_code(config: Config) -> list[str]:
    """List the code run to read the data. A bare module name is ours or the working folder's."""
    corpora = [config.data, *config.data.mix]
    modules = [corpus.dataset for corpus in corpora if "/" in corpus.dataset]
    return modules + [
        f"the commands in {corpus.data_path}" for corpus in corpora if corpus.allow_commands
    ]
