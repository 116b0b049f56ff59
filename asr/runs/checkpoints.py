"""Whole checkpoints: each a folder that appears all at once. docs/runs.md gives the format."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from asr.runs.weights import load_safely, serialise
from asr.support.errors import InputError
from asr.support.files import check_version, flush_folder, write_atomically

FORMAT_VERSION = 1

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


def newest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("epoch-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: (place_of(path), path.name), reverse=True)


def publish(folder: Path, state: dict[str, Any]) -> Path:
    progress = state["progress"]
    final = folder / name_for(progress)
    partial = folder / ".partial"
    content = serialise(state)
    manifest = {
        "version": FORMAT_VERSION,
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
    flush_folder(folder)
    return final


def prune(folder: Path, keep: int) -> None:
    doomed = folder / ".doomed"
    for checkpoint in newest_first(folder)[keep:]:
        # Renamed first, it can never be found half deleted.
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(doomed))


def verify(checkpoint: Path) -> dict[str, Any]:
    """The manifest, if the checkpoint is whole."""
    try:
        manifest = json.loads((checkpoint / "manifest.json").read_bytes())
        check_version(manifest["version"], FORMAT_VERSION, checkpoint)
        with (checkpoint / "state.pt").open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"]:
                raise Damaged("state.pt does not match its checksum")
        return {"position": int(manifest["position"])}
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None
    except OSError as error:  # A passing fault of the disk must not cost the run a checkpoint.
        raise InputError(f"{checkpoint} cannot be read: {error.strerror}. Try again.") from None


def load(checkpoint: Path) -> dict[str, Any]:
    return load_safely(checkpoint / "state.pt")
