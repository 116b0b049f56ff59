"""Files for sherpa-onnx. It takes tensors by their order, and decodes a plain CTC best path."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn

from asr.data.audio.resampling import resample
from asr.exports.base import Export, SourceRun, Transcriber, difference, noise
from asr.exports.graphs import ChunkGraph, WholeGraph
from asr.exports.onnx_files import OnnxSession, write_graph
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_extra
from asr.tasks.frames import FrameTask
from asr.text.normalise import as_words

FORMAT_VERSION = 1

_BLANK = "<blk>"
# Its reader of raw audio gives this rate at unit variance, and takes frames to be 20 ms apart.
_RATE = 16_000
_SPEECH_RMS = 0.05  # The level that the graph gives it back.
_BATCH = {0: "batch"}
_REACH = 128  # soxr's filter has died away after this many samples at the lower rate.


class _Sherpa(Export):
    runtime = "sherpa-onnx"

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        if not source.has_plain_ctc_paths():
            raise InputError(
                "sherpa-onnx takes each frame's best class and drops a blank, and this run's "
                "criterion has transitions, repeat labels or no blank. Use --format onnx, or train "
                "with criterion_type ctc."
            )
        if taken := {_BLANK, "SIL"} & set(source.tokenizer.tokens):
            raise InputError(
                f"sherpa-onnx never writes {shortlist(sorted(taken))}, which is among the run's "
                "tokens. Use --format onnx."
            )
        self._library = import_extra("sherpa_onnx", "sherpa", "--format sherpa")

    def write(self, folder: Path) -> None:
        symbols = list(self.source.tokenizer.tokens)
        symbols.insert((self.source.task.criterion.silent or 0) % (len(symbols) + 1), _BLANK)
        # It takes tokens whose highest byte is this one for byte pairs, and garbles them.
        if max("".join(symbols).replace("▁", "").encode()) == 0xC6:
            symbols.append("<∅>")
        lines = (f"{symbol} {number}\n" for number, symbol in enumerate(symbols))
        (folder / "tokens.txt").write_bytes("".join(lines).encode())
        self._write_graph(folder / self.main_file)
        self.source.write_search(folder)

    def _write_graph(self, path: Path) -> None:
        raise NotImplementedError

    def _arguments(self, folder: Path) -> dict[str, Any]:
        return {"model": str(folder / self.main_file), "tokens": str(folder / "tokens.txt")}

    def _call(self, name: str, folder: Path) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self._arguments(folder).items())
        return f"Load it with sherpa_onnx.{name}({arguments})"


class _RawAudioGraph(nn.Module):
    def __init__(self, task: FrameTask) -> None:
        super().__init__()
        self.whole, self.rate = WholeGraph(task), task.frontend.sample_rate
        self.resampler = PolyphaseResampler(_RATE, self.rate)
        # Frames are repeated, which changes no text, so that its timestamps are right.
        self.hundredths = max(round(100 * task.frame_seconds()), 2)

    def forward(self, audio: Tensor) -> Tensor:
        audio = self.resampled(_SPEECH_RMS * audio)
        lengths = torch.ones_like(audio[:, 0], dtype=torch.long) * audio.shape[1]
        scores, counts = self.whole(audio, lengths)
        is_audio = torch.arange(scores.shape[1]) < counts[:1]  # The graph may add a few frames.
        last = is_audio.long().sum() - 1
        return scores[:, torch.minimum(self.repeats(scores.shape[1]), last)]

    def resampled(self, audio: Tensor) -> Tensor:
        return audio if self.rate == _RATE else self.resampler(audio)

    def repeats(self, num_frames: int) -> Tensor:
        return torch.arange((num_frames * self.hundredths + 1) // 2) * 2 // self.hundredths


class WholeSherpa(_Sherpa):
    def largest_error(self, folder: Path) -> float:
        session, graph = OnnxSession(folder / self.main_file), _RawAudioGraph(self.source.task)
        errors = []
        for seconds in (0.53, 4.207):
            (samples,), _ = noise([seconds], _RATE)
            ((found,),) = session.run(samples[None] / _SPEECH_RMS)
            wanted = self.source.scores(graph.resampled(torch.from_numpy(samples)[None])[0].numpy())
            places = graph.repeats(len(found))[: len(found)].clamp_max(len(wanted) - 1)
            is_whole = len(found) >= len(graph.repeats(len(wanted)))
            errors.append(difference(found, wanted[places.numpy()]) if is_whole else math.inf)
        return float(np.max(errors))

    def transcriber(self, folder: Path) -> Transcriber:
        recognizer = self._library.OfflineRecognizer.from_omnilingual_asr_ctc(
            **self._arguments(folder), num_threads=torch.get_num_threads()
        )

        def transcribe(samples: ndarray) -> str:
            stream = recognizer.create_stream()
            stream.accept_waveform(_RATE, resample(samples, self.source.sample_rate, _RATE))
            recognizer.decode_stream(stream)
            return as_words(stream.result.text)

        return transcribe

    def usage(self, folder: Path) -> str:
        return self._call("OfflineRecognizer.from_omnilingual_asr_ctc", folder)

    def _write_graph(self, path: Path) -> None:
        inputs = {"audio": (noise([1.0], _RATE)[0], {1: "samples"})}
        metadata = {"model_type": "omnilingual-asr", "version": FORMAT_VERSION}
        graph = _RawAudioGraph(self.source.task)
        write_graph(graph, inputs, {"scores": {1: "frames"}}, path, metadata)


class _NemoGraph(nn.Module):
    """The whole state is the first of NeMo's three caches. The others pass through."""

    def __init__(self, chunk: ChunkGraph) -> None:
        super().__init__()
        self.chunk = chunk

    def forward(
        self, banks: Tensor, lengths: Tensor, state: Tensor, spare: Tensor, count: Tensor
    ) -> tuple[Tensor, ...]:
        scores, lengths, after = self.chunk.from_banks(banks.mT, lengths, state.flatten(1))
        return scores, lengths, after[:, None, None], spare + 1, count + lengths


class StreamingSherpa(_Sherpa):
    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        self._graph = ChunkGraph(source.task, source.chunk_seconds)
        self._step = self._graph.step

    def largest_error(self, folder: Path) -> float:
        """With sherpa-onnx's own filter banks."""
        session, step = OnnxSession(folder / self.main_file), self._step
        rate, size = self.source.sample_rate, step.feature_frames
        (samples,), _ = noise([7 * step.shift_samples / rate], rate)
        stream = self._recognizer(folder).create_stream()
        stream.accept_waveform(rate, samples)
        stream.input_finished()
        banks = np.array(stream.get_frames(0, 7 * size), np.float32).reshape(7, 1, size, -1)
        _, lengths, *caches = (example[:1] for example in self._examples())
        found = []
        for chunk in banks:
            scores, _, *caches = session.run(chunk.transpose(0, 2, 1), lengths, *caches)
            found.append(scores[0])
        return difference(np.concatenate(found), self.source.scores(samples))

    def transcriber(self, folder: Path) -> Transcriber:
        recognizer, rate = self._recognizer(folder), self.source.sample_rate

        def transcribe(samples: ndarray) -> str:
            stream = recognizer.create_stream()
            # It runs only whole chunks, so the last needs filling.
            zeros = self.source.task.tail_samples + self._step.window_samples
            stream.accept_waveform(rate, np.pad(samples, (0, zeros)))
            stream.input_finished()
            while recognizer.is_ready(stream):
                recognizer.decode_stream(stream)
            return as_words(recognizer.get_result(stream))

        return transcribe

    def usage(self, folder: Path) -> str:
        return self._call("OnlineRecognizer.from_nemo_ctc", folder)

    def _arguments(self, folder: Path) -> dict[str, Any]:
        sizes = {"sample_rate": self.source.sample_rate}
        return (
            super()._arguments(folder) | sizes | {"feature_dim": self._step.frontend.num_features}
        )

    def _recognizer(self, folder: Path) -> Any:
        return self._library.OnlineRecognizer.from_nemo_ctc(
            **self._arguments(folder), num_threads=1
        )

    def _examples(self) -> list[ndarray]:
        step = self._step
        return [
            np.zeros((2, step.frontend.num_features, step.feature_frames), np.float32),
            np.full(2, step.feature_frames),
            np.zeros((2, 1, 1, step.state_size), np.float32),
            np.zeros((2, 1, 1, 1), np.float32),
            np.zeros(2, np.int64),
        ]

    def _write_graph(self, path: Path) -> None:
        step = self._step
        caches = ["cache_last_channel", "cache_last_time", "cache_last_channel_len"]
        examples = zip(["audio_signal", "length", *caches], self._examples())
        outputs = ["logprobs", "encoded_lengths", *(f"{name}_next" for name in caches)]
        metadata = {f"{name}_dim{axis}": 1 for name in caches[:2] for axis in (1, 2, 3)} | {
            "cache_last_channel_dim3": step.state_size,
            "window_size": step.feature_frames,
            "chunk_shift": step.feature_frames,
            "subsampling_factor": step.feature_frames // step.chunk_frames,
            "vocab_size": len(self.source.tokenizer.tokens),
            "sample_rate": self.source.sample_rate,
            "feature_dim": step.frontend.num_features,
            "version": FORMAT_VERSION,
        }
        inputs = {name: (example, _BATCH) for name, example in examples}
        write_graph(_NemoGraph(self._graph), inputs, dict.fromkeys(outputs, _BATCH), path, metadata)


class PolyphaseResampler:
    """Makes `given` samples of each `taken`, with one filter for each of them.

    soxr treats the first few samples in a way of its own, and may round the length the other way.
    """

    def __init__(self, rate: int, new_rate: int) -> None:
        # A rate such as 44,101 has so many phases that their filters would take gigabytes. Rounding
        # it to 25 Hz changes the speed by about 0.1% at most.
        if rate * new_rate // math.gcd(rate, new_rate) ** 2 > 2**22:
            rate, new_rate = round(rate / 25), round(new_rate / 25)
        common = math.gcd(rate, new_rate)
        self.taken, self.given = taken, given = rate // common, new_rate // common
        periods = -(-_REACH // min(taken, given))
        self.reach = periods * taken
        # The weight of an input sample is what an impulse there leaves in the middle period.
        impulses = np.eye(2 * self.reach + taken, dtype=np.float32)
        weights = [resample(row, taken, given)[periods * given :][:given] for row in impulses]
        self.filters = torch.from_numpy(np.stack(weights, 1))[:, None]

    def __call__(self, audio: Tensor) -> Tensor:
        """Resample [batch, samples]."""
        count = (2 * audio.shape[1] * self.given + self.taken) // (2 * self.taken)
        padded = F.pad(audio, (self.reach, self.reach + self.taken))
        phases = F.conv1d(padded[:, None], self.filters, stride=self.taken)
        # PyTorch 2.11 cannot tell the length of a slice here when it exports.
        return phases.transpose(1, 2).flatten(1).index_select(1, torch.arange(count))
