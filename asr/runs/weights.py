"""Read and write a run's weights, as one plain state dict for each part of its task.

A folder may also hold a frozen encoder, once. Its other files then leave out each tensor that is
the same there.
"""

import contextlib
import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr.runs import migrate
from asr.runs.folder import RunFolder
from asr.support.errors import InputError, shortlist
from asr.support.files import check_version, replacing
from asr.tasks.task import PARTS, Weights

START_VERSION = 1

_SAMPLED = 1024  # How many values of each tensor go into a fingerprint.
_MAPPED_BYTES = 2**28


def save_atomically(path: Path, state: Any) -> None:
    with replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch.save hides a full disk behind an error of its own.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Hash values from all over each tensor, so that a score can name the weights it belongs to.

    The hash does not depend on the tensors' names, order or device.
    """

    def hashed(tensor: Tensor) -> bytes:
        values = tensor.detach().flatten()[:: tensor.numel() // _SAMPLED | 1]
        return hashlib.sha256(values.float().numpy(force=True).tobytes()).digest()

    return hashlib.sha256(b"".join(sorted(map(hashed, weights.values())))).hexdigest()[:24]


def load_safely(path: Path, mapped: bool = False) -> Any:
    """Load tensors and plain values. No code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check --checkpoint_path.") from None
    except Exception as error:  # Damage shows as almost any kind of error.
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which are never loaded "
            f"({type(error).__name__}). Copy it again, or save it as a plain state dict."
        ) from None


def write_encoder(folder: RunFolder, weights: Weights) -> None:
    save_atomically(folder.encoder, _part_of(weights, "model"))


def share_encoder(folder: RunFolder, parent: RunFolder, frozen: Weights, task: nn.Module) -> bool:
    """Link to the parent's encoder if that has these weights and fits the task. Return if it did.

    No run changes that file in place, and either folder can be moved or deleted by itself.
    """
    with contextlib.suppress(InputError, OSError):
        stored, shapes = read_encoder(parent), {k: v.shape for k, v in task.state_dict().items()}
        fits = all(shapes.get(name) == tensor.shape for name, tensor in stored.items())
        if fits and all(name in stored and stored[name].equal(frozen[name]) for name in frozen):
            folder.encoder.hardlink_to(parent.encoder)
            return True
    return False


def read_encoder(folder: RunFolder) -> Weights:
    return _read_part(folder.encoder, "model", mapped=True) if folder.encoder.exists() else {}


def without_encoder(folder: RunFolder, weights: Weights) -> Weights:
    kept: Weights = {}
    try:
        stored, num_compared = read_encoder(folder), 0
        for name, tensor in weights.items():
            if num_compared > _MAPPED_BYTES:  # A new mapping lets go of the pages that were read.
                stored, num_compared = read_encoder(folder), 0
            if not (name in stored and tensor.equal(stored[name])):
                kept[name] = tensor
            num_compared += tensor.nbytes * (name in stored)
    except InputError:  # Then the weights are kept whole.
        return weights
    return kept


def write_start(folder: RunFolder, weights: Weights) -> None:
    stored = {"version": START_VERSION, "weights": without_encoder(folder, weights)}
    save_atomically(folder.start, stored)


def read_start(folder: RunFolder) -> Weights:
    """Read the weights that a run has started from."""
    if not folder.start.exists():
        raise InputError(
            f"{folder} has no {folder.start.name}, as a run from random weights has none. If it "
            "started from another run, give that as --with."
        )
    stored = load_safely(folder.start, mapped=True)
    if not (isinstance(stored, dict) and stored.keys() >= {"version", "weights"}):
        raise InputError(f"{folder.start} does not hold starting weights. Copy it again.")
    check_version(stored["version"], START_VERSION, folder.start)
    return read_encoder(folder) | stored["weights"]


def usable_weights(state: dict[str, Any]) -> Weights:
    """Return a checkpoint's weights, or their moving average if the run keeps one."""
    return state["weights"] | state["optimizer"].get("average", {})


def write_weights(folder: RunFolder, weights: Weights, best: bool) -> None:
    weights = without_encoder(folder, weights)
    for part in PARTS:
        if (tensors := _part_of(weights, part)) or part != "head":
            save_atomically(folder.weights(part, best), tensors)


def _part_of(weights: Weights, part: str) -> Weights:
    prefix = f"{part}."
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def read_weights(folder: RunFolder, best: bool, mapped: bool = False) -> Weights:
    """Read the best or last weights. `mapped` memory-maps the files whose format allows it."""
    weights = read_encoder(folder)
    for part in PARTS:
        path = folder.weights(part, best)
        if part == "model" or path.exists():  # CTC has no weights to miss.
            weights |= _read_part(path, part, mapped and zipfile.is_zipfile(path))
    return migrate.weights(weights)


def _read_part(path: Path, part: str, mapped: bool = False) -> Weights:
    state = load_safely(path, mapped)
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} is not a state dict. Save the {part}'s state_dict() there.")
    return {f"{part}.{str(k).removeprefix('module.')}": v for k, v in state.items()}


def load_weights(task: nn.Module, weights: Weights, origin: Path) -> None:
    expected = task.state_dict()
    faults = [
        f"{name} is {list(weights[name].shape)} there and {list(tensor.shape)} here"
        for name, tensor in expected.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    faults += [f"{name} is missing there" for name in expected if name not in weights]
    faults += [f"{name} has no place here" for name in weights if name not in expected]
    lacks_encoder = not RunFolder(origin.parent).encoder.exists() and not any(
        ".encoder." in k for k in weights
    )
    if lacks_encoder and any(name.startswith("model.encoder.") for name in expected):
        raise InputError(
            f"{origin} has no weights for the encoder. Copy the run's encoder.checkpoint beside it."
        )
    if faults:
        raise InputError(
            f"The checkpoint {origin} has another shape than this config's model: "
            f"{shortlist(faults, 2)}. Use the config and tokens that it was trained with."
        )
    task.load_state_dict(weights)
