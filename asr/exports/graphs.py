"""Wrap a task as modules from audio to path scores, which include all feature extraction."""

from torch import Tensor, nn

from asr.data.features.frontend import LogMel
from asr.data.features.kaldi import KaldiFrames
from asr.data.features.waveform import Waveform
from asr.inference.stream import ChunkStep
from asr.models.base import zero_padding
from asr.support.spectra import mirrored
from asr.tasks.frames import FrameTask
from asr.tasks.task import Task


def as_exported(task: Task, outputs: Tensor, lengths: Tensor) -> Tensor:
    """Return the path scores of a model's outputs. A transducer's stay as they are."""
    is_by_frame = isinstance(task, FrameTask)
    return task.criterion.path_scores(outputs, lengths).frames if is_by_frame else outputs


class WholeGraph(nn.Module):
    """Maps padded utterances [batch, samples] and their lengths to scores and their lengths."""

    def __init__(self, task: FrameTask) -> None:
        super().__init__()
        self.task = task

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        frontend = self.task.frontend
        if isinstance(frontend, LogMel):
            half = frontend.fft_size // 2
            audio = mirrored(audio, lengths, half, half, repeats_edge=False)
            lengths = 1 + (lengths - frontend.fft_size % 2) // frontend.hop
        elif isinstance(frontend, KaldiFrames):
            audio = mirrored(audio, lengths, frontend.lead, frontend.span, repeats_edge=True)
            lengths = (lengths + frontend.hop // 2) // frontend.hop
        else:
            assert isinstance(frontend, Waveform)
            audio = _standardised(audio, lengths) if frontend.normalise else audio
        emissions, lengths = self.task.model(frontend(audio, lengths), lengths)
        return as_exported(self.task, emissions, lengths), lengths


class ChunkGraph(nn.Module):
    """Maps each stream's window, its chunk's length and its state to scores and the next state."""

    def __init__(self, task: Task, chunk_seconds: float | None) -> None:
        super().__init__()
        self.step, self.task = ChunkStep(task, chunk_seconds), task

    def forward(self, audio: Tensor, lengths: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        frontend = self.step.frontend
        lengths = (lengths + frontend.hop // 2) // frontend.hop
        return self.from_banks(frontend.filter_banks(audio), lengths, state)

    def from_banks(self, banks: Tensor, lengths: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        emissions, state = self.step(banks, lengths, state)
        lengths = self.step.model.output_lengths(lengths)
        return as_exported(self.task, emissions, lengths), lengths, state


def _standardised(audio: Tensor, lengths: Tensor) -> Tensor:
    counts = lengths[:, None]
    mean = zero_padding(audio, lengths, 1).sum(1, True) / counts
    centred = zero_padding(audio - mean, lengths, 1)
    return centred / (centred.square().sum(1, True) / counts + 1e-7).sqrt()
