"""Store what `asr.evaluate` fits for a run: a tuned search, and calibrated confidences."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asr.config import DecodeConfig
from asr.data.corpus import identity
from asr.data.dataset import Data
from asr.decoding.confidence import Calibration
from asr.runs.folder import RunFolder
from asr.support.files import as_json, file_checksum, stored_json, write_output, writing
from asr.support.log import log_once

SEARCH_VERSION = CALIBRATION_VERSION = 1
FittedData = dict[str, Any]  # The fingerprint and identities of the split that was fitted on.
_BLOCK = 2**24
_SAMPLED = 64  # How many values of each parameter go into `parameter_hash`.
# The tuned weights mean nothing for another language model.
_OTHER_SEARCH = {"decode", "decode.lm", "decode.lm_order"}
_DECODER = {True: "beam", False: "best_path"}  # A calibration's key, by whether it is for a beam.


def save_search(
    folder: RunFolder, settings: DecodeConfig, lm: Path | None, fitted_on: FittedData | None = None
) -> str | None:
    """Keep a search with a copy of its language model, and return the copy's name.

    The copy is named after its content, so that a crash leaves the earlier search whole.
    """
    copy = lm and folder.tuned_lm(file_checksum(lm))
    if lm and copy and not copy.exists():
        with lm.open("rb") as file:
            write_output(copy, iter(lambda: file.read(_BLOCK), b""))
    name = copy.name if copy else None
    decode = settings.model_dump(exclude={"nbest"}) | {"lm": name, "lm_order": None}
    origin = {"fitted_on": fitted_on} if fitted_on else {}
    write_output(folder.search, as_json({"version": SEARCH_VERSION, "decode": decode, **origin}, 2))
    with writing(folder.path):
        for outdated in set(folder.tuned_lms()) - {copy}:
            outdated.unlink()
    return name


def load_search(
    folder: RunFolder, settings: DecodeConfig, overrides: Sequence[str]
) -> DecodeConfig | None:
    keys = {override.partition("=")[0] for override in overrides}
    if keys & _OTHER_SEARCH or not folder.search.exists():
        return None
    with stored_json(folder.search, SEARCH_VERSION) as saved:
        stored = {**saved["decode"]}
        stored["lm"] = stored["lm"] and str(folder.path / Path(stored["lm"]).name)
        kept = {key: value for key, value in stored.items() if f"decode.{key}" not in keys}
        return DecodeConfig(**settings.model_dump() | kept)


def save_calibration(
    folder: RunFolder, task: nn.Module, beam: bool, calibration: Calibration, fitted_on: FittedData
) -> None:
    stored: dict[str, Any] = {}
    if folder.calibration.exists():
        with stored_json(folder.calibration, CALIBRATION_VERSION) as earlier:
            stored |= earlier
    entry = {"weights": parameter_hash(task), **calibration._asdict(), "fitted_on": fitted_on}
    stored |= {"version": CALIBRATION_VERSION, _DECODER[beam]: entry}
    write_output(folder.calibration, as_json(stored, indent=2))


def load_calibration(
    folder: RunFolder, task: nn.Module, beam: bool, quietly: bool = False
) -> Calibration | None:
    """Return the calibration for these weights and this decoder, if the run keeps one."""
    if not folder.calibration.exists():
        return None
    with stored_json(folder.calibration, CALIBRATION_VERSION) as stored:
        entry = stored.get(_DECODER[beam])
        if entry and entry["weights"] == parameter_hash(task):
            return Calibration.of(entry["bias"], entry["coefficients"])
    if not quietly:
        other = "other weights" if entry else "the best path" if beam else "a beam search"
        log_once(
            f"The confidences of {folder} are calibrated for {other}, and so not for this use. "
            "Run asr.evaluate --calibrate for it."
        )
    return None


def read_fitted_data(path: Path, beam: bool | None = None) -> FittedData | None:
    """Return the data that a stored search, or with `beam` a calibration, names as fitted on."""
    with stored_json(path, SEARCH_VERSION if beam is None else CALIBRATION_VERSION) as stored:
        entry = stored if beam is None else stored[_DECODER[beam]]
        if (fitted := entry.get("fitted_on")) is None:
            return None
        identity.from_texts(fitted["identities"])  # This raises if they are damaged.
        return {key: fitted[key] for key in ("fingerprint", "identities")}


def parameter_hash(task: nn.Module) -> str:
    samples = [values.flatten()[:_SAMPLED] for _, values in sorted(task.named_parameters())]
    return hashlib.sha256(torch.cat(samples).float().numpy(force=True).tobytes()).hexdigest()[:24]


def fitted_data(data: Data, split: str) -> FittedData:
    identities = list(map(identity.as_text, data.identities(split)))
    return {"fingerprint": data.examples(split).fingerprint, "identities": identities}


def overlaps(fitted: FittedData, data: Data, split: str) -> bool:
    """Say whether any audio of this split is in the fitted data."""
    if not fitted["identities"]:  # A dataset module's own features have no identities.
        return bool(fitted["fingerprint"] == data.examples(split).fingerprint)
    others = identity.from_texts(fitted["identities"])
    return bool(identity.share_audio(data.identities(split), others).any())
