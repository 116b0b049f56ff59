"""What all formats share: the run that is exported, and how an export is checked."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.config import DecodeConfig
from asr.runs import tuned
from asr.runs.folder import RunFolder
from asr.runs.run import Run
from asr.runs.weights import fingerprint
from asr.support.errors import InputError, RunError
from asr.tasks.frames import frame_task

_TOLERANCE = 5e-3

Transcriber = Callable[[ndarray], str]  # Of samples at the model's rate.


class SourceRun:
    """The run that is exported. A streaming model is exported as a stream, unless `offline`."""

    def __init__(self, run: Run, best: bool, chunk_seconds: float | None, offline: bool) -> None:
        self.run, self.config, self.chunk_seconds = run, run.config, chunk_seconds
        task = run.task(*run.weights(best)).place_on(torch.device("cpu"))
        self.task, self.tokenizer = frame_task(task, "An export"), run.tokenizer
        self.weights = fingerprint(task.state_dict())
        self.streams = chunk_seconds is not None or bool(task.chunking and not offline)
        if self.streams:
            task.set_chunk_size(chunk_seconds)

    @property
    def sample_rate(self) -> int:
        return self.task.frontend.sample_rate

    def write_search(self, folder: Path) -> DecodeConfig:
        """Write a tuned search, or one with a language model, as a run keeps it.

        Return its settings, which name the model's copy in that folder.
        """
        decode = self.run.search_settings
        if not (self.run.tuned_search or decode.lm):
            return decode
        if decode.lm and not Path(decode.lm).is_file():
            raise InputError(
                f"The run's language model {decode.lm} does not exist. Put it back, or export "
                "without it by --override decode.lm=null."
            )
        name = tuned.save_search(RunFolder(folder), decode, Path(decode.lm) if decode.lm else None)
        return decode.model_copy(update={"lm": name})

    def scores(self, samples: ndarray) -> ndarray:
        """PyTorch's for one utterance, [frames, classes]."""
        return self.task.criterion.path_scores(*self._emit(samples)).frames[0].numpy()

    def transitions(self) -> Tensor | None:
        nothing = torch.zeros(1, 1, self.task.criterion.num_outputs), torch.tensor([1])
        return self.task.criterion.path_scores(*nothing).transitions

    def has_plain_ctc_paths(self) -> bool:
        """Whether its text is each frame's best class, collapsed, without a blank."""
        criterion = self.task.criterion
        is_plain = criterion.silent is not None and not criterion.num_replabels
        return is_plain and self.transitions() is None

    def _emit(self, samples: ndarray) -> tuple[Tensor, Tensor]:
        features = self.task.frontend.utterance_features(samples)[None]
        return self.task.model(features, torch.tensor(features.shape[2:]))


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
