"""A system as one ONNX graph from audio to path scores. docs/decoding.md gives the format."""

import math
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.config import Config
from asr.data.features.frontend import LogMel
from asr.data.features.waveform import Waveform
from asr.models.base import zero_padding
from asr.support.errors import RunError
from asr.support.files import as_json, writing
from asr.support.imports import import_extra
from asr.system.system import System
from asr.text import WORDSEP, Preprocessor

FORMAT_VERSION = 1

_TOLERANCE = 5e-3
# Unlike the traced batch in size and in length, so that a shape frozen into the graph shows.
_TRACED_SECONDS, _CHECKED_SECONDS = [1.0, 0.7], [[0.53], [1.31, 4.207, 2.5]]


class _Graph(nn.Module):
    """The front ends prepare each utterance on the host, so their work is done again in here."""

    def __init__(self, system: System) -> None:
        super().__init__()
        self.system = system

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        frontend = self.system.frontend
        if isinstance(frontend, LogMel):
            features, lengths = _log_mel(frontend, audio, lengths)
        else:
            assert isinstance(frontend, Waveform)
            features = (_standardised(audio, lengths) if frontend.normalise else audio)[:, None]
        emissions, lengths = self.system.model(features, lengths)
        return self.system.criterion.path_scores(emissions, lengths).frames, lengths


def _log_mel(frontend: LogMel, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    size, half = frontend.fft_size, frontend.fft_size // 2
    places, last = (torch.arange(audio.shape[1] + 2 * half) - half).abs(), lengths[:, None] - 1
    reflected = audio.gather(1, (last - (last - places).abs()).clamp_min(0))
    # The Fourier transform as a convolution, which every runtime has.
    angles = torch.outer(torch.arange(half + 1), torch.arange(size)).double() * 2 * math.pi / size
    basis = torch.cat([angles.cos(), angles.sin()]).float() * frontend.window
    parts = F.conv1d(reflected[:, None], basis[:, None], stride=frontend.hop).square()
    power = (parts[:, : half + 1] + parts[:, half + 1 :]).transpose(1, 2)
    frames = 1 + (lengths - size % 2) // frontend.hop
    return frontend.from_power(power, frames), frames


def _standardised(audio: Tensor, lengths: Tensor) -> Tensor:
    counts = lengths[:, None]
    centred = zero_padding(
        audio - zero_padding(audio, lengths, 1).sum(1, True) / counts, lengths, 1
    )
    return centred / (centred.square().sum(1, True) / counts + 1e-7).sqrt()


@torch.no_grad()
def export(
    system: System, preprocessor: Preprocessor, config: Config, run: Path, output: Path
) -> float:
    """Write the export if it passes its check, and return its largest error."""
    import_extra("onnx", "onnx", "asr.export")
    runtime = import_extra("onnxruntime", "onnx", "asr.export")
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output) as scratch:
            path = Path(scratch) / "model.onnx"
            _trace(system, path)
            error = _largest_error(system, runtime, path)
            if not error <= _TOLERANCE:
                raise RunError(f"The export is {error:.1e} away from PyTorch, so it is not kept.")
            description = _describe(system, preprocessor, config)
            (path.parent / "model.json").write_text(as_json(description), encoding="utf-8")
            if not (output.samefile(run) and (run / "text.json").exists()):
                preprocessor.save(path.parent)
            if config.decode.lm_order and (run / "lm.arpa").exists():
                shutil.copyfile(run / "lm.arpa", path.parent / "lm.arpa")
            for file in sorted(path.parent.iterdir(), key=lambda file: file == path):
                file.replace(output / file.name)
    return error


def _trace(system: System, path: Path) -> None:
    axes = {"audio": {0: "batch", 1: "samples"}, "lengths": {0: "batch"}}
    axes |= {"scores": {0: "batch", 1: "frames"}, "num_frames": {0: "batch"}}
    # torch.export cannot follow a packed RNN, and this exporter can. Its warnings of constants in
    # the trace are what the check settles.
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Graph(system).eval(),
                _noise(_TRACED_SECONDS, system.frontend.sample_rate),
                path,
                input_names=["audio", "lengths"],
                output_names=["scores", "num_frames"],
                dynamic_axes=axes,
                opset_version=17,
                dynamo=False,
            )
    except RuntimeError as error:
        raise RunError(f"This model cannot be exported: {str(error).splitlines()[0]}") from None


def _largest_error(system: System, runtime: Any, path: Path) -> float:
    """In the scores of each utterance in a batch, against PyTorch on that utterance alone."""
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    errors = []
    for seconds in _CHECKED_SECONDS:
        audio, lengths = (tensor.numpy() for tensor in _noise(seconds, system.frontend.sample_rate))
        try:
            scores, counts = session.run(None, {"audio": audio, "lengths": lengths})
        except Exception as error:  # onnxruntime's errors share no base class.
            raise RunError(f"The export fails in onnxruntime: {error}") from None
        for samples, length, row, count in zip(audio, lengths, scores, counts):
            features = system.frontend.alone(samples[:length])[None]
            alone = system.model(features, torch.tensor(features.shape[2:]))
            wanted = system.criterion.path_scores(*alone).frames[0].numpy()
            same_shape = row[:count].shape == wanted.shape
            errors.append(abs(row[:count] - wanted).max() if same_shape else math.inf)
    return float(np.max(errors))


def _noise(seconds: list[float], rate: int) -> tuple[Tensor, Tensor]:
    """Bursts of noise. The padding is not silent, so a graph that listens to it fails its check."""
    lengths = torch.tensor([round(duration * rate) for duration in seconds])
    shape = len(seconds), int(lengths.max())
    loudness = 0.02 + 0.1 * (torch.arange(shape[1]) * 20 / rate).sin().clamp_min(0)
    return loudness * torch.randn(shape, generator=torch.Generator().manual_seed(0)), lengths


def _describe(system: System, preprocessor: Preprocessor, config: Config) -> dict[str, Any]:
    criterion = system.criterion
    nothing = torch.zeros(1, 1, criterion.num_outputs), torch.tensor([1])
    transitions = criterion.path_scores(*nothing).transitions
    return {
        "version": FORMAT_VERSION,
        "sample_rate": system.frontend.sample_rate,
        "frame_seconds": system.frame_seconds(),
        "tokens": preprocessor.tokens,
        "word_separator": WORDSEP,
        "silent_class": criterion.silent,
        "num_replabels": criterion.num_replabels,
        "transitions": None if transitions is None else transitions.tolist(),
        "decode": config.decode.model_dump(),
    }
