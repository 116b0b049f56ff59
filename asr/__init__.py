"""Train speech recognisers, and put them to use."""

import importlib
from typing import TYPE_CHECKING, Any

from asr.support.errors import InputError

if TYPE_CHECKING:
    from asr.inference.recognizer import Recognizer
    from asr.training.callbacks import Callback
    from asr.training.events import EpochResult, Validation
    from asr.training.loop import Trainer

__all__ = ["Callback", "EpochResult", "InputError", "Recognizer", "Trainer", "Validation"]

_HOMES = {
    "Callback": "asr.training.callbacks",
    "EpochResult": "asr.training.events",
    "Recognizer": "asr.inference.recognizer",
    "Trainer": "asr.training.loop",
    "Validation": "asr.training.events",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for PyTorch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'asr' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
