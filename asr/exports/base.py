"""The run that is exported, and the interface that each export format implements."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.config import DecodeConfig
from asr.exports.graphs import ChunkGraph, as_exported
from asr.runs import tuned
from asr.runs.folder import RunFolder
from asr.runs.run import Run
from asr.runs.weights import fingerprint
from asr.support.errors import InputError
from asr.tasks.frames import FrameTask
from asr.tasks.rnnt import TransducerTask
from asr.tasks.seq2seq import Seq2SeqTask
from asr.text.normalise import as_words

Transcriber = Callable[[ndarray], str]  # Turns samples at the model's rate into text.
ScorePairs = Iterator[tuple[ndarray, ndarray]]  # The export's scores, and PyTorch's.


class SourceRun:
    """The run that is exported. A streaming model is exported as a stream, unless `offline`."""

    def __init__(self, run: Run, best: bool, chunk_seconds: float | None, offline: bool) -> None:
        self.run = run
        task = run.task(*run.weights(best)).place_on(torch.device("cpu"))
        if not isinstance(task, FrameTask | TransducerTask | Seq2SeqTask):
            raise task.unsupported("An export")
        self.task: Any = task
        self.tokenizer, self.is_transducer = run.tokenizer, isinstance(task, TransducerTask)
        self.weights, self.sample_rate = fingerprint(task.state_dict()), task.frontend.sample_rate
        self.streams = chunk_seconds is not None or bool(task.chunking and not offline)
        if self.streams:
            task.set_chunk_size(chunk_seconds)
            self.chunk_graph = ChunkGraph(self.task, chunk_seconds)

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
        """Compute one utterance's path scores, or a transducer's states, in PyTorch."""
        features = self.task.frontend.utterance_features(samples)[None]
        emissions, lengths = self.task.model(features, torch.tensor(features.shape[2:]))
        return as_exported(self.task, emissions, lengths)[0].numpy()

    def as_words(self, text: str) -> str:
        """Tidy a runtime's transcript, which may spell out a published model's control tokens."""
        for name, token in zip(self.tokenizer.names, self.tokenizer.tokens):
            text = text if token else text.replace(name, "")
        return as_words(text)

    def transitions(self) -> Tensor | None:
        one_frame = torch.zeros(1, 1, self.task.criterion.num_outputs), torch.tensor([1])
        return self.task.criterion.path_scores(*one_frame).transitions

    def has_plain_ctc_paths(self) -> bool:
        """Say whether the text is each frame's best class, with repeats and blanks removed."""
        criterion = self.task.criterion
        is_plain = criterion.silent is not None and not criterion.num_replabels
        return is_plain and self.transitions() is None


class Export:
    """One export format. Its constructor refuses a model that the format cannot hold."""

    runtime: ClassVar[str]
    main_file: ClassVar[str] = "model.onnx"  # Moved into place last.
    other_graphs: ClassVar[tuple[str, ...]] = ()  # The ONNX files beside the main one.

    def __init__(self, source: SourceRun) -> None:
        self.source = source

    def write(self, folder: Path) -> None:
        raise NotImplementedError

    def score_pairs(self, folder: Path) -> ScorePairs:
        """Run the export and PyTorch on the same noise, and yield both of their scores."""
        raise NotImplementedError

    def transcriber(self, folder: Path) -> Transcriber:
        """Load the export in its runtime, and return a function that transcribes with it."""
        raise NotImplementedError

    def usage(self, folder: Path) -> str:
        """Tell the user how to load the export, if that depends on the model."""
        return ""


def noise(seconds: list[float], rate: int) -> tuple[ndarray, ndarray]:
    """Make rows of noise bursts, and their lengths. The padding is noise too, so a leak shows."""
    lengths = np.array([round(duration * rate) for duration in seconds])
    loudness = 0.02 + 0.1 * np.sin(np.arange(lengths.max()) * 20 / rate).clip(min=0)
    rows = loudness * np.random.default_rng(0).standard_normal((len(seconds), lengths.max()))
    return rows.astype(np.float32), lengths
