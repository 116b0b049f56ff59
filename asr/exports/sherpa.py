"""The `sherpa` format. sherpa-onnx takes tensors by position, and decodes plain CTC greedily."""

import operator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from asr.data.audio.resampling import resample
from asr.exports.base import Export, ScorePairs, SourceRun, Transcriber, noise
from asr.exports.graphs import WholeGraph
from asr.exports.onnx_files import BATCH, load_graph, write_graph
from asr.exports.resampler import PolyphaseResampler
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_extra
from asr.tasks.frames import FrameTask

FORMAT_VERSION = 1

_BLANK = "<blk>"
# sherpa-onnx feeds raw audio at this rate and unit variance, and assumes frames 20 ms apart.
_RATE = 16_000
_SPEECH_RMS = 0.05  # The graph scales that audio back to this level.


class Sherpa(Export):
    runtime = "sherpa-onnx"
    rate = _RATE  # That of the audio which its reader of whole utterances takes.
    loader: str  # The function of `sherpa_onnx` that loads this export.

    def __init__(self, source: SourceRun) -> None:
        super().__init__(source)
        if not (source.is_transducer or source.has_plain_ctc_paths()):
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
        source, tokenizer = self.source, self.source.tokenizer
        symbols = list(tokenizer.names)
        blank = -1 if source.is_transducer else source.task.criterion.silent or 0
        symbols.insert(blank % (len(symbols) + 1), _BLANK)
        # With this highest byte, sherpa-onnx takes the tokens for byte pairs and garbles them.
        if max("".join(symbols).replace("▁", "").encode()) == 0xC6:
            symbols.insert(len(symbols) - source.is_transducer, "<∅>")
        self.num_symbols = len(symbols)
        lines = (f"{symbol} {number}\n" for number, symbol in enumerate(symbols))
        (folder / "tokens.txt").write_bytes("".join(lines).encode())
        self._write_graph(folder / self.main_file)
        self.source.write_search(folder)

    def _write_graph(self, path: Path) -> None:
        raise NotImplementedError

    def _metadata(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION}

    def _arguments(self, folder: Path) -> dict[str, Any]:
        return {"model": str(folder / self.main_file), "tokens": str(folder / "tokens.txt")}

    def _recognizer(self, folder: Path, num_threads: int = 1) -> Any:
        load = operator.attrgetter(self.loader)(self._library)
        return load(**self._arguments(folder), num_threads=num_threads)

    def transcriber(self, folder: Path) -> Transcriber:
        recognizer = self._recognizer(folder, torch.get_num_threads())

        def transcribe(samples: ndarray) -> str:
            stream = recognizer.create_stream()
            stream.accept_waveform(self.rate, resample(samples, self.source.sample_rate, self.rate))
            recognizer.decode_stream(stream)
            return self.source.as_words(stream.result.text)

        return transcribe

    def usage(self, folder: Path) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self._arguments(folder).items())
        return f"Load it with sherpa_onnx.{self.loader}({arguments})"


class _RawAudioGraph(nn.Module):
    def __init__(self, task: FrameTask) -> None:
        super().__init__()
        self.whole, rate = WholeGraph(task), task.frontend.sample_rate
        self.resample = nn.Identity() if rate == _RATE else PolyphaseResampler(_RATE, rate)
        # Frames are repeated, which changes no text, so that sherpa-onnx's timestamps are right.
        self.hundredths = max(round(100 * task.frame_seconds()), 2)

    def forward(self, audio: Tensor) -> Tensor:
        audio = self.resample(_SPEECH_RMS * audio)
        lengths = torch.ones_like(audio[:, 0], dtype=torch.long) * audio.shape[1]
        scores, counts = self.whole(audio, lengths)
        is_audio = torch.arange(scores.shape[1]) < counts[:1]  # The graph may add a few frames.
        last = is_audio.long().sum() - 1
        return scores[:, torch.minimum(self.repeats(scores.shape[1]), last)]

    def repeats(self, num_frames: int) -> Tensor:
        return torch.arange((num_frames * self.hundredths + 1) // 2) * 2 // self.hundredths


class WholeSherpa(Sherpa):
    loader = "OfflineRecognizer.from_omnilingual_asr_ctc"

    def score_pairs(self, folder: Path) -> ScorePairs:
        graph, module = load_graph(folder / self.main_file), _RawAudioGraph(self.source.task)
        for seconds in (0.53, 4.207):
            batch, _ = noise([seconds], _RATE)
            ((scores,),) = graph(batch / _SPEECH_RMS)
            expected = self.source.scores(module.resample(torch.from_numpy(batch))[0].numpy())
            # The export may repeat the last frame, but must not end early.
            count = max(len(scores), len(module.repeats(len(expected))))
            yield scores, expected.take(module.repeats(count)[:count].numpy(), 0, mode="clip")

    def _write_graph(self, path: Path) -> None:
        inputs = {"audio": (noise([1.0], _RATE)[0], {1: "samples"})}
        metadata = {"model_type": "omnilingual-asr", **self._metadata()}
        graph = _RawAudioGraph(self.source.task)
        write_graph(graph, inputs, {"scores": {1: "frames"}}, path, metadata)


class _NemoGraph(nn.Module):
    """Gives a chunk graph NeMo's interface. The first of its three caches holds all the state."""

    def __init__(self, source: SourceRun) -> None:
        super().__init__()
        self.chunk, self.is_transducer = source.chunk_graph, source.is_transducer

    def forward(
        self, banks: Tensor, lengths: Tensor, state: Tensor, spare: Tensor, count: Tensor
    ) -> tuple[Tensor, ...]:
        scores, lengths, after = self.chunk.from_banks(banks.mT, lengths, state.flatten(1))
        scores = scores.mT if self.is_transducer else scores
        return scores, lengths, after[:, None, None], spare + 1, count + lengths


class StreamingSherpa(Sherpa):
    loader = "OnlineRecognizer.from_nemo_ctc"

    def score_pairs(self, folder: Path) -> ScorePairs:
        """Feed the export the filter banks that sherpa-onnx itself computes."""
        graph, step = load_graph(folder / self.main_file), self.source.chunk_graph.step
        rate, size = self.source.sample_rate, step.feature_frames
        (samples,), _ = noise([7 * step.shift_samples / rate], rate)
        stream = self._recognizer(folder).create_stream()
        stream.accept_waveform(rate, samples)
        stream.input_finished()
        banks = np.array(stream.get_frames(0, 7 * size), np.float32).reshape(7, 1, size, -1)
        _, lengths, *caches = (example[:1] for example in self._examples())
        chunk_scores = []
        for chunk in banks:
            scores, _, *caches = graph(chunk.transpose(0, 2, 1), lengths, *caches)
            chunk_scores.append(scores[0].T if self.source.is_transducer else scores[0])
        yield np.concatenate(chunk_scores), self.source.scores(samples)

    def transcriber(self, folder: Path) -> Transcriber:
        recognizer, rate = self._recognizer(folder), self.source.sample_rate

        def transcribe(samples: ndarray) -> str:
            stream = recognizer.create_stream()
            # sherpa-onnx runs only whole chunks, so the last needs filling.
            zeros = self.source.task.tail_samples + self.source.chunk_graph.step.window_samples
            stream.accept_waveform(rate, np.pad(samples, (0, zeros)))
            stream.input_finished()
            while recognizer.is_ready(stream):
                recognizer.decode_stream(stream)
            return self.source.as_words(recognizer.get_result(stream))

        return transcribe

    def _arguments(self, folder: Path) -> dict[str, Any]:
        rate, bins = self.source.sample_rate, self.source.chunk_graph.step.frontend.num_features
        return super()._arguments(folder) | {"sample_rate": rate, "feature_dim": bins}

    def _examples(self) -> list[ndarray]:
        step = self.source.chunk_graph.step
        return [
            np.zeros((2, step.frontend.num_features, step.feature_frames), np.float32),
            np.full(2, step.feature_frames),
            np.zeros((2, 1, 1, step.state_size), np.float32),
            np.zeros((2, 1, 1, 1), np.float32),
            np.zeros(2, np.int64),
        ]

    def _write_graph(self, path: Path) -> None:
        step = self.source.chunk_graph.step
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
            **self._metadata(),
        }
        inputs = {name: (example, BATCH) for name, example in examples}
        write_graph(_NemoGraph(self.source), inputs, dict.fromkeys(outputs, BATCH), path, metadata)
