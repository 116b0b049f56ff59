"""Train speech recognisers, and put them to use."""

import importlib
from typing import TYPE_CHECKING, Any

from asr.support.errors import InputError, RunError

if TYPE_CHECKING:
    from asr.decoding.hypothesis import Hypothesis
    from asr.evaluation.job import score
    from asr.inference.recognizer import Recognizer
    from asr.tasks.task import Task
    from asr.training.callbacks import Callback
    from asr.training.fit import FitResult, fit
    from asr.training.loop import EpochResult, Trainer, Validation

__all__ = [
    "Callback",
    "EpochResult",
    "FitResult",
    "Hypothesis",
    "InputError",
    "Recognizer",
    "RunError",
    "Task",
    "Trainer",
    "Validation",
    "fit",
    "score",
]

_HOMES = {
    "Callback": "asr.training.callbacks",
    "EpochResult": "asr.training.loop",
    "FitResult": "asr.training.fit",
    "Hypothesis": "asr.decoding.hypothesis",
    "Recognizer": "asr.inference.recognizer",
    "Task": "asr.tasks.task",
    "Trainer": "asr.training.loop",
    "Validation": "asr.training.loop",
    "fit": "asr.training.fit",
    "score": "asr.evaluation.job",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for PyTorch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'asr' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
