"""Name the files of a run folder. No other module names them, and this one imports no torch."""

import contextlib
import fnmatch
import json
import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from asr.support.errors import InputError
from asr.support.files import as_bytes, as_json, read_json, write_atomically, writing
from asr.support.ledger import Ledger, set_aside
from asr.support.log import log

REASSURANCE = "The last checkpoint is whole: continue with --restore."
# The ranks of a job that was just killed may take a moment to release the lock.
_LOCK_WAIT_SECONDS = 3
Files = Mapping[str, str | bytes]  # Contents by name.


class RunFolder:
    """The paths in a run folder, and the rules for writing there. docs/runs.md lists the files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._usual_config, self._other_config = path / "config.json", path / "config.resolved.json"
        self.tokenizer, self.tokens = path / "text.json", path / "tokens.txt"
        self.pieces, self.lexicon = path / "tokens.model", path / "lexicon.txt"
        self.published_pieces = path / "tokenizer.json"
        self.vocabulary, self.lm = path / "vocabulary.json", path / "lm.arpa"
        self.holdout, self.trained = path / "holdout.json", path / "trained.npz"
        self.checkpoints, self.encoder = path / "checkpoints", self.weights("encoder")
        self.start = self.weights("start")
        self.adaptation, self.adapting = path / "adapt.json", path / "adapt"
        self.metrics, self.provenance = path / "metrics.jsonl", path / "provenance.json"
        self.best_score, self.worst = path / "best.json", path / "worst.json"
        self.evaluations, self.average = path / "eval", path / "average"
        self.blend = path / "blend"
        self.search, self.calibration = path / "decode.json", path / "confidence.json"
        self.tensorboard, self.wandb = path / "tensorboard", path / "wandb"
        self.log, self.profile = path / "train.log", path / "profile"
        self.sweep_log, self.sweep_done = path / "sweep.log", path / "sweep.done"
        self._ledger, self._launch = Ledger(path), path / ".launch"
        self._description = [
            *(self._usual_config, self._other_config, self.tokenizer, self.tokens, self.pieces),
            *(self.lexicon, self.vocabulary, self.lm, self.holdout, self.trained),
            self.published_pieces,
        ]
        self._training_results = [
            *(self.checkpoints, self.weights("*"), self.weights("*", best=True), self.metrics),
            *(self.provenance, self.best_score, self.worst, self.tensorboard, self.wandb),
            *(self.search, self.tuned_lm("*"), self.calibration, self.adaptation, self.adapting),
        ]

    @classmethod
    def of(cls, source: Path) -> "RunFolder":
        """Return this folder, or the one that holds this file."""
        return cls(source.parent if source.is_file() else source)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Path:
        """The run's config, which has another name if `config.json` is the user's own file."""
        return self._other_config if self._other_config.exists() else self._usual_config

    def stores_config_in(self, path: Path) -> bool:
        """Say whether the run here may have written this config, under either of its names."""
        return path in (self._usual_config, self._other_config) and self.holds_a_run()

    def weights(self, part: str = "model", best: bool = False) -> Path:
        return self.path / (f"{part}.checkpoint.best" if best else f"{part}.checkpoint")

    def holds_weights_in(self, path: Path) -> bool:
        return any(path.match(self.weights("*", best).name) for best in (False, True))

    def tuned_lm(self, checksum: str) -> Path:
        return self.path / f"decode-{checksum[:12]}.lm"

    def tuned_lms(self) -> list[Path]:
        return self._existing([self.tuned_lm("?" * 12)])

    def best_weights(self) -> list[Path]:
        return self._existing([self.weights("*", best=True)])

    def evaluation(self, split: str) -> Path:
        """Return a split's results folder. A split that is a path must not lead elsewhere."""
        return self.evaluations / (Path(split).name.strip(".") or "split")

    def export(self, form: str) -> Path:
        return self.path / ("export" if form == "onnx" else f"export-{form}")

    def holds_a_run(self) -> bool:
        has_weights = self.weights().exists() or self.weights(best=True).exists()
        return has_weights or any(self.checkpoints.glob("epoch-*-step-*"))

    def description(self) -> list[Path]:
        """List the files that the weights need beside them to be used."""
        return self._existing(self._description)

    def results(self) -> list[Path]:
        """List what training and evaluation have written here."""
        return self._existing([*self._training_results, self.evaluations])

    def rewritten(self) -> list[Path]:
        """List the results that a new run would replace, though the folder holds no run."""
        parts = "head", "criterion"
        weights = [self.weights(part, best) for part in parts for best in (False, True)]
        weights += [self.encoder, self.start]
        return self._existing([self.metrics, self.provenance, self.worst, *weights])

    def owns(self, name: str) -> bool:
        """Say whether a file is part of the run. Evaluations are not, as they can be redone."""
        paths = [*self._description, *self._training_results, self.log]
        return any(fnmatch.fnmatchcase(name, path.name) for path in paths) and self.holds_a_run()

    def config_file(self, config: dict[str, Any], given: Path | None = None) -> dict[str, str]:
        """Return the run's config by file name, leaving a user's own `config.json` in place."""
        usual, path = self._usual_config, self.config
        is_given = bool(given and given.exists() and usual.exists() and usual.samefile(given))
        if (is_given or not self.holds_a_run()) and self._ledger.edited([usual]):
            with contextlib.suppress(InputError):
                if path == usual and read_json(usual) == json.loads(as_json(config)):
                    return {}
            log.info(f"{usual} is yours, so the run's config is {self._other_config.name}.")
            path = self._other_config
        return {path.name: as_json(config, indent=2)}

    def foreign_files(self, files: Files) -> list[Path]:
        """List the files that writing `files` would replace, and that no run has written."""
        paths = self._ledger.edited(self.path / name for name in files)
        return [path for path in paths if path.read_bytes() != as_bytes(files[path.name])]

    def write_description(self, files: Files) -> None:
        """Write these files, after copying aside any of those names that no run has written."""
        if foreign := self.foreign_files(files):
            backup = self.set_aside(foreign, "replaced", copy=True)
            log.info(
                f"The run writes its own {', '.join(path.name for path in foreign)}. What was "
                f"there is kept in {backup}."
            )
        with writing(self.path, REASSURANCE):
            self._ledger.add(files.values())
            for name, content in files.items():
                write_atomically(self.path / name, content)

    def was_started_by(self, launch: str) -> bool:
        """Say whether this job of torchrun or Slurm started or continued the run here."""
        return self._launch.is_file() and self._launch.read_bytes() == as_bytes(launch)

    def note_launch(self, launch: str) -> None:
        with writing(self.path, REASSURANCE):
            if launch:
                write_atomically(self._launch, launch)
            else:
                self._launch.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The kernel drops the lock with its process, so none is ever stale."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a+b", buffering=0)
        with lock:
            if not acquire_lock(lock.fileno()):
                lock.seek(0)
                raise InputError(
                    f"Another run is writing to {self.path} ({lock.read().decode()}). "
                    "Stop it, or choose another --checkpoint_path."
                )
            with writing(self.path, REASSURANCE):
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
                for leftover in self.path.glob(".*.partial"):
                    leftover.unlink()
            yield

    def set_aside(self, paths: Iterable[Path], reason: str, copy: bool = False) -> Path:
        """Move or copy files to where no run touches them. Only `checkpoint.keep` deletes any."""
        return set_aside(self.path, paths, reason, copy)

    def add_record(self, line: str) -> None:
        with writing(self.metrics, REASSURANCE), self.metrics.open("ab") as file:
            file.write(as_bytes(line))

    def _existing(self, patterns: Iterable[Path]) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern.name)]


def acquire_lock(descriptor: int) -> bool:
    """Take a lock that, unlike a `FileLock`, passes to the forked writer of a last checkpoint."""
    try:
        if not lock_descriptor(descriptor, blocking=False):
            time.sleep(_LOCK_WAIT_SECONDS)
        return lock_descriptor(descriptor, blocking=False)
    except OSError:
        log.warning("This file system has no locks, so take care to start one run a folder.")
        return True
