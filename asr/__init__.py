"""Train speech recognisers, and put them to use."""

import importlib
from typing import TYPE_CHECKING, Any

from asr.support.errors import InputError, RunError

# ruff: noqa: F401  # These imports show type checkers the names that `__getattr__` gives.
if TYPE_CHECKING:
    from asr.adaptation.job import AdaptResult, adapt_model
    from asr.decoding.hypothesis import Hypothesis
    from asr.evaluation.job import score
    from asr.inference.recognizer import Recognizer
    from asr.tasks.task import Task
    from asr.training.callbacks import Callback
    from asr.training.fit import FitResult, fit
    from asr.training.loop import EpochResult, Trainer, Validation

_MODULE_OF = {
    "AdaptResult": "asr.adaptation.job",
    "Callback": "asr.training.callbacks",
    "EpochResult": "asr.training.loop",
    "FitResult": "asr.training.fit",
    "Hypothesis": "asr.decoding.hypothesis",
    "Recognizer": "asr.inference.recognizer",
    "Task": "asr.tasks.task",
    "Trainer": "asr.training.loop",
    "Validation": "asr.training.loop",
    "adapt_model": "asr.adaptation.job",
    "fit": "asr.training.fit",
    "score": "asr.evaluation.job",
}
__all__ = ["InputError", "RunError", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `--help` does not wait for PyTorch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'asr' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
