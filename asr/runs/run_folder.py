"""A run's folder. Its top-level weights and metrics are derived from the newest checkpoint."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from asr.runs import checkpoints, layout
from asr.runs.weights import read_weights, usable_weights, write_weights
from asr.support.errors import InputError
from asr.support.files import as_bytes, as_json, read_json, write_atomically, writing
from asr.support.ledger import Ledger, set_aside
from asr.support.log import log
from asr.system.config import parse_config

# The ranks of a job that was just killed may take a moment to let go.
_LOCK_WAIT_SECONDS = 3
_REASSURANCE = "The last checkpoint is whole: continue with --restore."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.log = path / "train.log"
        self._ledger = Ledger(path)
        self._launch = path / ".launch"

    @property
    def config(self) -> Path:
        return layout.config_path(self.path)

    def holds_a_run(self) -> bool:
        return layout.holds_a_run(self.path)

    def description(self) -> list[Path]:
        """What the weights need beside them, to be used."""
        return [path for name in layout.DESCRIPTION for path in self.path.glob(name)]

    def saved_config(self) -> dict[str, Any] | None:
        """The folder's, or if that is missing or damaged a checkpoint's."""
        with contextlib.suppress(InputError):
            parse_config(saved := read_json(self.config))
            return saved
        for checkpoint in checkpoints.newest_first(self.checkpoints):
            with contextlib.suppress(InputError):
                return checkpoints.load(checkpoint)["config"]
        return None

    def results(self) -> list[Path]:
        """What training and evaluation have written here."""
        return [path for name in layout.RESULTS for path in self.path.glob(name)]

    def config_file(self, config: dict[str, Any], given: Path | None) -> dict[str, str]:
        """The run's config under its name. A config.json of the user's own stays as it is."""
        usual, name = self.path / "config.json", self.config.name
        is_given = bool(given and given.exists() and usual.exists() and usual.samefile(given))
        if (is_given or not self.holds_a_run()) and self._ledger.foreign([usual]):
            with contextlib.suppress(InputError):
                if name == usual.name and read_json(usual) == json.loads(as_json(config)):
                    return {}
            log.info(f"{usual} is yours, so the run's config is {layout.RESOLVED_CONFIG}.")
            name = layout.RESOLVED_CONFIG
        return {name: as_json(config, indent=2)}

    def foreign_files(self, files: Mapping[str, str | bytes]) -> list[Path]:
        """The files that these would replace, and that no run has written."""
        paths = self._ledger.foreign(self.path / name for name in files)
        return [path for path in paths if path.read_bytes() != as_bytes(files[path.name])]

    def write_description(self, files: Mapping[str, str | bytes]) -> None:
        """Any file that no run wrote is first copied aside."""
        if foreign := self.foreign_files(files):
            place = self.set_aside(foreign, "replaced", copy=True)
            log.info(
                f"The run writes its own {', '.join(path.name for path in foreign)}. What was "
                f"there is kept in {place}."
            )
        with writing(self.path, _REASSURANCE):
            self._ledger.add(files.values())
            for name, content in files.items():
                write_atomically(self.path / name, content)

    def check_can_be_derived(self, overwrite: bool) -> None:
        """Raise unless an average or a conversion may be written here."""
        is_derived = (self.path / "text.json").exists() and not self.metrics.exists()
        if self.checkpoints.exists() or (self.holds_a_run() and not is_derived):
            raise InputError(f"{self.path} holds a run that was trained. Choose another --output.")
        if not overwrite and (taken := self._displaced()):
            raise InputError(f"{taken[0]} exists. Pass --overwrite to replace it.")

    def clear(self) -> None:
        """Set aside an earlier average or conversion, with all that was measured on it."""
        if displaced := self._displaced():
            place = self.set_aside(displaced, "overwritten")
            log.info(f"What was in {self.path} is now in {place}.")

    def _displaced(self) -> list[Path]:
        return self.results() + self.description()

    def was_started_by(self, launch: str) -> bool:
        """Whether this job of a launcher has made the run that is here its own."""
        return self._launch.is_file() and self._launch.read_bytes() == as_bytes(launch)

    def note_launch(self, launch: str) -> None:
        with writing(self.path, _REASSURANCE):
            if launch:
                write_atomically(self._launch, launch)
            else:
                self._launch.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with its process, so none is ever stale."""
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
            with writing(self.path, _REASSURANCE):
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
                for leftover in self.path.glob(".*.partial"):
                    leftover.unlink()
            yield

    def set_aside(self, paths: Iterable[Path], reason: str, copy: bool = False) -> Path:
        """Put files where no run touches them. Nothing is deleted but by `checkpoint.keep`."""
        return set_aside(self.path, paths, reason, copy)

    def save(self, state: dict[str, Any], keep: int, with_best: bool) -> None:
        with writing(self.checkpoints, _REASSURANCE):
            checkpoints.publish(self.checkpoints, state)
            self._write_weights(state, with_best)
            checkpoints.prune(self.checkpoints, keep)

    def has_other_best(self, state: dict[str, Any]) -> bool:
        """Whether the best weights' files are whole, and differ from this checkpoint's best."""
        try:
            found = read_weights(self.path, best=True)
        except InputError:
            return False
        shapes = {name: tensor.shape for name, tensor in state["weights"].items()}
        if shapes != {name: tensor.shape for name, tensor in found.items()}:
            return False
        best = state["best_weights"]
        return not best or not all(best[name].equal(tensor) for name, tensor in found.items())

    def rewind_to(self, state: dict[str, Any], with_best: bool) -> None:
        """Make the derived files those of this checkpoint, whenever the last run was cut off."""
        with writing(self.path, _REASSURANCE):
            self._write_weights(state, with_best)
            write_atomically(self.metrics, "".join(state["progress"]["records"]))

    def add_record(self, line: str) -> None:
        with writing(self.metrics, _REASSURANCE), self.metrics.open("ab") as file:
            file.write(as_bytes(line))

    def _write_weights(self, state: dict[str, Any], with_best: bool) -> None:
        write_weights(self.path, usable_weights(state), best=False)
        if with_best and state["best_weights"]:
            write_weights(self.path, state["best_weights"], best=True)


def results_name(split: str) -> str:
    """Its folder under `eval`. A split may be named by a path, which must not lead out of there."""
    return Path(split).name.strip(".") or "split"


def acquire_lock(descriptor: int) -> bool:
    """Unlike a `FileLock`, this lock also passes to the forked process that writes a last save."""
    try:
        if not lock_descriptor(descriptor, blocking=False):
            time.sleep(_LOCK_WAIT_SECONDS)
        return lock_descriptor(descriptor, blocking=False)
    except OSError:
        log.warning("This file system has no locks, so take care to start one run a folder.")
        return True
