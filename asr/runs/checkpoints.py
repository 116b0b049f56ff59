"""Save and load checkpoints, each a folder that appears atomically. docs/runs.md has the format."""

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
    save_atomically,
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
    """Name a checkpoint. In mid-epoch, a run may save both before and after a validation."""
    validated = progress["position"] and progress.get("validated_at") == progress["updates"]
    name = f"epoch-{progress['epoch']:04}-step-{progress['updates']:09}"
    return f"{name}-validated" if validated else name


def epoch_and_updates(checkpoint: Path) -> tuple[int, int]:
    """Return the numbers of complete epochs and of all updates in a checkpoint's name."""
    match = _NAME.fullmatch(checkpoint.name)
    assert match
    return int(match[1]), int(match[2])


def newest_first(folder: RunFolder) -> list[Path]:
    paths = [path for path in folder.checkpoints.glob("epoch-*") if _NAME.fullmatch(path.name)]
    return sorted(paths, key=lambda path: (epoch_and_updates(path), path.name), reverse=True)


def save(folder: RunFolder, state: dict[str, Any], keep: int, with_best: bool) -> None:
    with writing(folder.checkpoints, REASSURANCE):
        publish(folder, state)
        derive_weights(folder, state, with_best)
        doomed = folder.checkpoints / ".doomed"
        for checkpoint in newest_first(folder)[keep:]:
            # Rename it first, so that it is never found half deleted.
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(checkpoint.rename(doomed))


def has_other_best(folder: RunFolder, state: dict[str, Any]) -> bool:
    """Say whether the folder's best weights are whole, and differ from this checkpoint's best."""
    try:
        stored = read_weights(folder, best=True)
    except InputError:
        return False
    shapes = {name: tensor.shape for name, tensor in state["weights"].items()}
    if shapes != {name: tensor.shape for name, tensor in stored.items()}:
        return False
    best = state["best_weights"]
    return not best or not all(best[name].equal(tensor) for name, tensor in stored.items())


def derive_weights(folder: RunFolder, state: dict[str, Any], with_best: bool) -> None:
    write_weights(folder, usable_weights(state), best=False)
    if with_best and state["best_weights"]:
        write_weights(folder, state["best_weights"], best=True)


def publish(folder: RunFolder, state: dict[str, Any]) -> Path:
    progress = state["progress"]
    final = folder.checkpoints / name_for(progress)
    partial = folder.checkpoints / ".partial"
    trimmed = {key: without_encoder(folder, state[key]) for key in _WEIGHTS if state[key]}
    uses_encoder = any(len(weights) < len(state[key]) for key, weights in trimmed.items())
    encoder = {"encoder_sha256": file_checksum(folder.encoder)} if uses_encoder else {}
    last = trimmed.get("weights", {})
    for name, best in trimmed.get("best_weights", {}).items():
        if name in last and best.equal(last[name]):  # One copy serves both.
            last[name] = best
    manifest = {"version": FORMAT_VERSION, **encoder, "position": progress["position"]}
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        save_atomically(partial / "state.pt", state | trimmed | encoder)
        manifest["sha256"] = file_checksum(partial / "state.pt")
        write_atomically(partial / "manifest.json", json.dumps(manifest))
        flush_folder(partial)
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    flush_folder(folder.checkpoints)
    return final


def verify(checkpoint: Path) -> int:
    """Raise `Damaged` unless the checkpoint is whole, and return its position in its epoch."""
    try:
        manifest = json.loads((checkpoint / "manifest.json").read_bytes())
        check_version(manifest["version"], FORMAT_VERSION, checkpoint)
        if file_checksum(checkpoint / "state.pt") != manifest["sha256"]:
            raise Damaged("state.pt does not match its checksum")
        encoder = RunFolder(checkpoint.parents[1]).encoder
        needs_encoder, checksum = "encoder_sha256" in manifest, manifest.get("encoder_sha256")
        if needs_encoder and not (encoder.exists() and file_checksum(encoder) == checksum):
            raise InputError(  # All checkpoints share this fault, so none is set aside for it.
                f"{encoder} is missing or damaged. Copy it again, or take it from a new run that "
                "starts as this one did, with --override optim.max_steps=1."
            )
        return int(manifest["position"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None
    except OSError as error:  # A passing fault of the disk must not cost the run a checkpoint.
        raise InputError(f"{checkpoint} cannot be read: {error.strerror}. Try again.") from None


def load(checkpoint: Path) -> dict[str, Any]:
    """Load a checkpoint's state, with the folder's frozen encoder put back into its weights."""
    state = load_safely(checkpoint / "state.pt")
    if state.pop("encoder_sha256", None):
        # Each gets its own mapping, or the best weights would keep the pages that the others read.
        folder, keys = (
            RunFolder(checkpoint.parents[1]),
            [k for k in _WEIGHTS if state[k] is not None],
        )
        state |= {key: read_encoder(folder) | state[key] for key in keys}
    return migrate.checkpoint(state, checkpoint)


def config_of(state: dict[str, Any], source: str = "A checkpoint") -> Config:
    """Parse a checkpoint's config again, which gives it the defaults of later keys."""
    return parse_config(state["config"], source=source, is_stored=True)
