"""What all formats share: the run that is exported, and how an export is checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.config import Config, DecodeConfig
from asr.runs.decoding import tuned
from asr.support.errors import InputError, RunError
from asr.system.system import System
from asr.text import Preprocessor

_TOLERANCE = 5e-3

Transcriber = Callable[[ndarray], str]  # Of samples at the model's rate.


@dataclass(frozen=True)
class SourceRun:
    run: Path
    config: Config
    system: System
    preprocessor: Preprocessor
    weights: str  # Their fingerprint.
    is_tuned: bool = False  # Whether the config's `decode` is the run's tuned search.
    chunk_seconds: float | None = None
    streams: bool = False

    @property
    def sample_rate(self) -> int:
        return self.system.frontend.sample_rate

    def write_search(self, folder: Path) -> DecodeConfig:
        """Write a tuned search, or one with a language model, as a run keeps it.

        Return its settings, which name the model's copy in that folder.
        """
        decode = self.config.decode
        if not (self.is_tuned or decode.lm):
            return decode
        if decode.lm and not Path(decode.lm).is_file():
            raise InputError(
                f"The run's language model {decode.lm} does not exist. Put it back, or export "
                "without it by --override decode.lm=null."
            )
        name = tuned.save(folder, decode, Path(decode.lm) if decode.lm else None)
        return decode.model_copy(update={"lm": name})

    def scores(self, samples: ndarray) -> ndarray:
        """PyTorch's for one utterance, [frames, classes]."""
        return self.system.criterion.path_scores(*self._emit(samples)).frames[0].numpy()

    def transitions(self) -> Tensor | None:
        nothing = torch.zeros(1, 1, self.system.criterion.num_outputs), torch.tensor([1])
        return self.system.criterion.path_scores(*nothing).transitions

    def has_plain_ctc_paths(self) -> bool:
        """Whether its text is each frame's best class, collapsed, without a blank."""
        criterion = self.system.criterion
        is_plain = criterion.silent is not None and not criterion.num_replabels
        return is_plain and self.transitions() is None

    def _emit(self, samples: ndarray) -> tuple[Tensor, Tensor]:
        features = self.system.frontend.alone(samples)[None]
        return self.system.model(features, torch.tensor(features.shape[2:]))


class Export:
    """Making one refuses a model that the format cannot hold."""

    runtime: ClassVar[str]
    main_file: ClassVar[str] = "model.onnx"  # Moved into place last.

    def __init__(self, source: SourceRun) -> None:
        self.source = source

    def write(self, folder: Path) -> None:
        raise NotImplementedError

    def largest_error(self, folder: Path) -> float:
        """In its scores, against PyTorch's."""
        raise NotImplementedError

    def transcriber(self, folder: Path) -> Transcriber:
        """In the runtime that the format is for."""
        raise NotImplementedError

    def usage(self, folder: Path) -> str:
        """How to load it, if that depends on the model."""
        return ""


def difference(found: ndarray, wanted: ndarray) -> float:
    return float(abs(found - wanted).max()) if found.shape == wanted.shape else math.inf


def require_close(error: float) -> None:
    if not error <= _TOLERANCE:
        raise RunError(f"The export is {error:.1e} away from PyTorch, so it is not kept.")


def noise(seconds: list[float], rate: int) -> tuple[ndarray, ndarray]:
    """Rows of bursts and their lengths. A graph that listens to the padding hears more of them."""
    lengths = np.array([round(duration * rate) for duration in seconds])
    loudness = 0.02 + 0.1 * np.sin(np.arange(lengths.max()) * 20 / rate).clip(min=0)
    rows = loudness * np.random.default_rng(0).standard_normal((len(seconds), lengths.max()))
    return rows.astype(np.float32), lengths
