"""Plain state dicts: `model.checkpoint`, `criterion.checkpoint` and their `.best` twins.

A folder may also have `encoder.checkpoint`. Its other files then leave out each tensor that is the
same in there, so that a frozen encoder is stored once.
"""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr.support.errors import InputError, shortlist
from asr.support.files import write_atomically
from asr.support.log import log

_PARTS = ("model", "criterion")
_SAMPLED = 1024  # Values of each tensor in a fingerprint.


def serialise(state: Any) -> memoryview:
    # Writing to a file itself, torch.save would hide a full disk behind an error of its own.
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getbuffer()


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """The name by which a score refers to its weights: a hash of values from all over each tensor.

    It does not depend on the tensors' names, order or device.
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


def weights_path(folder: Path, part: str = "model", best: bool = False) -> Path:
    return folder / (f"{part}.checkpoint.best" if best else f"{part}.checkpoint")


def encoder_path(folder: Path) -> Path:
    return weights_path(folder, "encoder")


def write_encoder(folder: Path, weights: dict[str, Tensor]) -> None:
    write_atomically(encoder_path(folder), serialise(_part_of(weights, "model")))


def read_encoder(folder: Path) -> dict[str, Tensor]:
    path = encoder_path(folder)
    return _read_part(path, "model", mapped=True) if path.exists() else {}


def without_encoder(folder: Path, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    try:
        stored = read_encoder(folder)
    except InputError:  # Then the weights are kept whole.
        return weights
    return {k: v for k, v in weights.items() if not (k in stored and v.equal(stored[k]))}


def usable_weights(state: dict[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's weights, with the moving average in their place if the run keeps one."""
    return state["weights"] | state["optimizer"].get("average", {})


def write_weights(folder: Path, weights: dict[str, Tensor], best: bool) -> None:
    weights = without_encoder(folder, weights)
    for part in _PARTS:
        write_atomically(weights_path(folder, part, best), serialise(_part_of(weights, part)))


def _part_of(weights: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = f"{part}."
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def read_weights(folder: Path, best: bool, mapped: bool = False) -> dict[str, Tensor]:
    """With `mapped`, only what is used is read from the disk, where the format allows that."""
    weights = read_encoder(folder)
    for part in _PARTS:
        path = weights_path(folder, part, best)
        if part == "model" or path.exists():  # CTC has no weights to miss.
            weights |= _read_part(path, part, mapped and zipfile.is_zipfile(path))
    return weights


def _read_part(path: Path, part: str, mapped: bool = False) -> dict[str, Tensor]:
    state = load_safely(path, mapped)
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} is not a state dict. Save the {part}'s state_dict() there.")
    return {f"{part}.{str(k).removeprefix('module.')}": v for k, v in state.items()}


def read_preferred(folder: Path, best: bool) -> tuple[dict[str, Tensor], Path]:
    """The best weights if they are wanted and exist, else the last, and the model's file."""
    if best and not weights_path(folder, best=True).exists() and weights_path(folder).exists():
        log.info(f"{folder} has no best weights yet, so the last ones are used.")
        best = False
    return read_weights(folder, best), weights_path(folder, best=best)


def load_weights(system: nn.Module, weights: dict[str, Tensor], origin: Path) -> None:
    expected = system.state_dict()
    faults = [
        f"{name} is {list(weights[name].shape)} there and {list(tensor.shape)} here"
        for name, tensor in expected.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    faults += [f"{name} is missing there" for name in expected if name not in weights]
    faults += [f"{name} has no place here" for name in weights if name not in expected]
    lacks_encoder = not encoder_path(origin.parent).exists() and not any(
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
    system.load_state_dict(weights)
