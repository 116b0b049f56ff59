"""Whole checkpoints: each a folder that appears all at once. docs/runs.md gives the format."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from asr.config import Config
from asr.runs import migrate
from asr.runs.folder import REASSURANCE, RunFolder
from asr.runs.weights import (
    load_safely,
    read_encoder,
    read_weights,
    serialise,
    usable_weights,
    without_encoder,
    write_weights,
)
from asr.support.errors import InputError
from asr.support.files import check_version, file_checksum, flush_folder, write_atomically, writing
from asr.tasks.building import parse_config

FORMAT_VERSION = 3

_WEIGHTS = ("weights", "best_weights")
_NAME = re.compile(r"epoch-(\d+)-step-(\d+)(-validated)?")


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


def name_for(progress: dict[str, Any]) -> str:
    """In mid-epoch, a run may save both before and after the validation that follows an update."""
    validated = progress["position"] and progress.get("validated_at") == progress["updates"]
    name = f"epoch-{progress['epoch']:04}-step-{progress['updates']:09}"
    return f"{name}-validated" if validated else name


def place_of(checkpoint: Path) -> tuple[int, int]:
    """Complete epochs, and updates in all."""
    match = _NAME.fullmatch(checkpoint.name)
    assert match
    return int(match[1]), int(match[2])


def newest_first(folder: RunFolder) -> list[Path]:
    found = [path for path in folder.checkpoints.glob("epoch-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: (place_of(path), path.name), reverse=True)


def save(folder: RunFolder, state: dict[str, Any], keep: int, with_best: bool) -> None:
    with writing(folder.checkpoints, REASSURANCE):
        publish(folder, state)
        _derive_weights(folder, state, with_best)
        _prune(folder, keep)


def rewind_to(folder: RunFolder, state: dict[str, Any], with_best: bool) -> None:
    """Make the weights and records this checkpoint's, wherever the last run was cut off."""
    with writing(folder.path, REASSURANCE):
        _derive_weights(folder, state, with_best)
        write_atomically(folder.metrics, "".join(state["progress"]["records"]))


def has_other_best(folder: RunFolder, state: dict[str, Any]) -> bool:
    """Say whether the folder's best weights are whole, and differ from this checkpoint's best."""
    try:
        found = read_weights(folder, best=True)
    except InputError:
        return False
    shapes = {name: tensor.shape for name, tensor in state["weights"].items()}
    if shapes != {name: tensor.shape for name, tensor in found.items()}:
        return False
    best = state["best_weights"]
    return not best or not all(best[name].equal(tensor) for name, tensor in found.items())


def _derive_weights(folder: RunFolder, state: dict[str, Any], with_best: bool) -> None:
    write_weights(folder, usable_weights(state), best=False)
    if with_best and state["best_weights"]:
        write_weights(folder, state["best_weights"], best=True)


def publish(folder: RunFolder, state: dict[str, Any]) -> Path:
    progress = state["progress"]
    final = folder.checkpoints / name_for(progress)
    partial = folder.checkpoints / ".partial"
    own = {key: without_encoder(folder, state[key]) for key in _WEIGHTS if state[key]}
    shares = any(len(weights) < len(state[key]) for key, weights in own.items())
    encoder = {"encoder_sha256": file_checksum(folder.encoder)} if shares else {}
    for name, best in own.get("best_weights", {}).items():
        if name in own["weights"] and best.equal(own["weights"][name]):  # One copy serves both.
            own["weights"][name] = best
    content = serialise(state | own | encoder)
    manifest = {
        "version": FORMAT_VERSION,
        **encoder,
        "position": progress["position"],
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        write_atomically(partial / "state.pt", content)
        write_atomically(partial / "manifest.json", json.dumps(manifest))
        flush_folder(partial)
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    flush_folder(folder.checkpoints)
    return final


def _prune(folder: RunFolder, keep: int) -> None:
    doomed = folder.checkpoints / ".doomed"
    for checkpoint in newest_first(folder)[keep:]:
        # Renamed first, it can never be found half deleted.
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(doomed))


def verify(checkpoint: Path) -> dict[str, Any]:
    """The manifest, if the checkpoint is whole."""
    try:
        manifest = json.loads((checkpoint / "manifest.json").read_bytes())
        check_version(manifest["version"], FORMAT_VERSION, checkpoint)
        if file_checksum(checkpoint / "state.pt") != manifest["sha256"]:
            raise Damaged("state.pt does not match its checksum")
        if "encoder_sha256" in manifest:
            _check_encoder(RunFolder(checkpoint.parents[1]).encoder, manifest["encoder_sha256"])
        return {"position": int(manifest["position"])}
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None
    except OSError as error:  # A passing fault of the disk must not cost the run a checkpoint.
        raise InputError(f"{checkpoint} cannot be read: {error.strerror}. Try again.") from None


def load(checkpoint: Path) -> dict[str, Any]:
    """With whole weights."""
    state = load_safely(checkpoint / "state.pt")
    if state.pop("encoder_sha256", None):
        encoder = read_encoder(RunFolder(checkpoint.parents[1]))
        state |= {key: encoder | state[key] for key in _WEIGHTS if state[key] is not None}
    return migrate.checkpoint(state, checkpoint)


def config_of(state: dict[str, Any], source: str = "A checkpoint") -> Config:
    """Parse a checkpoint's config again, which gives it the defaults of later keys."""
    return parse_config(state["config"], source=source, is_stored=True)


def _check_encoder(path: Path, expected: str) -> None:
    """All checkpoints share this fault, so none of them is set aside for it."""
    if not path.exists() or file_checksum(path) != expected:
        raise InputError(
            f"{path} is missing or damaged. Copy it again, or take it from a new run that starts "
            "as this one did, with --override optim.max_steps=1."
        )
