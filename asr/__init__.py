"""Train speech recognisers, and put them to use."""

import importlib
from typing import TYPE_CHECKING, Any

from asr.support.errors import InputError, RunError

if TYPE_CHECKING:
    from asr.calls.scoring import score
    from asr.calls.training import FitResult, fit
    from asr.inference.recognizer import Recognizer
    from asr.training.callbacks import Callback
    from asr.training.events import EpochResult, Validation
    from asr.training.loop import Trainer

__all__ = [
    "Callback",
    "EpochResult",
    "FitResult",
    "InputError",
    "Recognizer",
    "RunError",
    "Trainer",
    "Validation",
    "fit",
    "score",
]

_HOMES = {
    "Callback": "asr.training.callbacks",
    "EpochResult": "asr.training.events",
    "FitResult": "asr.calls.training",
    "Recognizer": "asr.inference.recognizer",
    "Trainer": "asr.training.loop",
    "Validation": "asr.training.events",
    "fit": "asr.calls.training",
    "score": "asr.calls.scoring",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for PyTorch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'asr' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
