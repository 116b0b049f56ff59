"""The calibrations of word confidences that a run keeps: one for best paths, one for a beam."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asr.decoding.confidence import Calibration
from asr.runs.decoding.fitted_data import FittedData, checked
from asr.support.files import as_json, stored_json, write_output
from asr.support.log import log_once

FORMAT_VERSION = 1

_NAME = "confidence.json"
_SAMPLED = 64  # Values of each parameter.


def save(
    run: Path, system: nn.Module, beam: bool, calibration: Calibration, fitted_on: FittedData
) -> None:
    own = {"weights": fingerprint(system), **calibration._asdict(), "fitted_on": fitted_on}
    stored = _read(run) | {"version": FORMAT_VERSION, _key(beam): own}
    write_output(run / _NAME, as_json(stored, indent=2))


def load(run: Path, system: nn.Module, beam: bool, quietly: bool = False) -> Calibration | None:
    """None if the run keeps none for these weights and this decoder."""
    if not (run / _NAME).exists():
        return None
    with stored_json(run / _NAME, FORMAT_VERSION) as stored:
        own = stored.get(_key(beam))
        if own and own["weights"] == fingerprint(system):
            return Calibration.of(own["bias"], own["coefficients"])
    if not quietly:
        other = "other weights" if own else "the best path" if beam else "a beam search"
        log_once(
            f"The confidences of {run} are calibrated for {other}, and so not for this use. Run "
            "asr.evaluate --calibrate for it."
        )
    return None


def fitted_on(run: Path, beam: bool) -> FittedData | None:
    with stored_json(run / _NAME, FORMAT_VERSION) as stored:
        return checked(stored[_key(beam)].get("fitted_on"))


def _key(beam: bool) -> str:
    return "beam" if beam else "best_path"


def _read(run: Path) -> dict[str, Any]:
    if not (run / _NAME).exists():
        return {}
    with stored_json(run / _NAME, FORMAT_VERSION) as stored:
        return stored


def fingerprint(system: nn.Module) -> str:
    samples = [values.flatten()[:_SAMPLED] for _, values in sorted(system.named_parameters())]
    return hashlib.sha256(torch.cat(samples).float().numpy(force=True).tobytes()).hexdigest()[:24]
