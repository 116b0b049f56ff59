"""A run's folder. Its top-level weights and metrics are derived from the newest checkpoint."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asr.engine import checkpoints
from asr.engine.weights import usable_weights, weights_path, write_weights
from asr.errors import InputError
from asr.files import write_atomically, writing
from asr.reporting.log import log

# The ranks of a job that was just killed may take a moment to let go.
_LOCK_WAIT_SECONDS = 3
_REASSURANCE = "The last checkpoint is whole: continue with --restore."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.config = path / "config.json"
        self.log = path / "train.log"

    def holds_a_run(self) -> bool:
        weights = [weights_path(self.path, best=best) for best in (False, True)]
        return bool(checkpoints.newest_first(self.checkpoints)) or any(map(Path.exists, weights))

    def description(self) -> list[Path]:
        """What the weights need beside them, to be used."""
        names = ["config.json", "text.json", "tokens.txt", "tokens.model", "lexicon.txt"]
        paths = [self.path / name for name in (*names, "vocabulary.json", "lm.arpa")]
        return [path for path in paths if path.exists()]

    def results(self) -> list[Path]:
        """What training and evaluation have written here."""
        names = ["checkpoints", "*.checkpoint", "*.checkpoint.best", "metrics.jsonl", "eval"]
        names += ["provenance.json", "worst.json", "tensorboard", "wandb"]
        return [path for name in names for path in self.path.glob(name)]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with its process, so none is ever stale."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a+b", buffering=0)
        with lock:
            deadline = time.monotonic() + _LOCK_WAIT_SECONDS
            while not _try_lock(lock.fileno()):
                if time.monotonic() > deadline:
                    lock.seek(0)
                    raise InputError(
                        f"Another run is writing to {self.path} ({lock.read().decode()}). "
                        "Stop it, or choose another --checkpoint_path."
                    )
                time.sleep(0.1)
            with writing(self.path, _REASSURANCE):
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
                for leftover in self.path.glob(".*.partial"):
                    leftover.unlink()
            yield

    def set_aside(self, paths: Iterable[Path], reason: str, copy: bool = False) -> Path:
        """Put files where no run touches them. Nothing is deleted but by `checkpoint.keep`."""
        numbered = (self.path / "set-aside" / f"{reason}-{n}" for n in itertools.count(1))
        place = next(path for path in numbered if not path.exists())
        with writing(place):
            place.mkdir(parents=True)
            for path in paths:
                (shutil.copy if copy else shutil.move)(path, place / path.name)
        return place

    def save(self, state: dict[str, Any], keep: int, with_best: bool) -> None:
        with writing(self.checkpoints, _REASSURANCE):
            for name, best in (state["best_weights"] or {}).items():
                if best.equal(state["weights"][name]):  # A frozen encoder is then stored once.
                    state["weights"][name] = best
            checkpoints.publish(self.checkpoints, state)
            self._write_weights(state, with_best)
            checkpoints.prune(self.checkpoints, keep)

    def rewind_to(self, state: dict[str, Any]) -> None:
        """Make the derived files those of this checkpoint, whenever the last run was cut off."""
        with writing(self.path, _REASSURANCE):
            self._write_weights(state, with_best=True)
            write_atomically(self.metrics, "".join(state["progress"]["records"]))

    def add_record(self, line: str) -> None:
        with writing(self.metrics, _REASSURANCE), self.metrics.open("a") as file:
            file.write(line)

    def _write_weights(self, state: dict[str, Any], with_best: bool) -> None:
        write_weights(self.path, usable_weights(state), best=False)
        if with_best and state["best_weights"]:
            write_weights(self.path, state["best_weights"], best=True)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        log.warning("This file system has no locks, so take care to start one run a folder.")
    return True
