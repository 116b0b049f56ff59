"""The `onnx` format: one graph from audio to path scores, whole or a chunk at a time."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from asr.criteria.kernels import backend_for
from asr.exports.base import Export, ScorePairs, Transcriber, noise
from asr.exports.graphs import WholeGraph
from asr.exports.onnx_files import BATCH, Graph, load_graph, write_graph
from asr.support.files import as_json
from asr.text import WORDSEP

FORMAT_VERSION = 2

# The checked batches differ from the traced one in size and length, so that a frozen shape shows.
_TRACED_SECONDS, _CHECKED_SECONDS = [1.0, 0.7], [[0.53], [1.31, 4.207, 2.5]]


class WholeOnnx(Export):
    runtime = "onnxruntime"

    def write(self, folder: Path) -> None:
        source = self.source
        self._write_graph(folder / self.main_file)
        description = self._description() | {"decode": source.write_search(folder).model_dump()}
        (folder / "model.json").write_text(as_json(description), encoding="utf-8")
        source.tokenizer.save(folder)
        if source.run.search_settings.lm_order and (lm := source.run.folder.lm).exists():
            shutil.copyfile(lm, folder / lm.name)

    def score_pairs(self, folder: Path) -> ScorePairs:
        """Pair each utterance's scores in a batch with PyTorch's for that utterance alone."""
        graph = load_graph(folder / self.main_file)
        for seconds in _CHECKED_SECONDS:
            audio, lengths = noise(seconds, self.source.sample_rate)
            for samples, length, scores in zip(audio, lengths, self._run(graph, audio, lengths)):
                yield scores, self.source.scores(samples[:length])

    def transcriber(self, folder: Path) -> Transcriber:
        graph, task = load_graph(folder / self.main_file), self.source.task
        transitions = self.source.transitions()

        def transcribe(samples: ndarray) -> str:
            samples = np.pad(samples, (0, task.tail_samples))
            (frames,) = self._run(graph, samples[None], np.array([len(samples)]))
            scores, lengths = torch.from_numpy(frames)[None], torch.tensor([len(frames)])
            if transitions is None:
                return task.labels.text_of(frames.argmax(1).tolist())
            paths = backend_for("asg_viterbi", scores).asg_viterbi(scores, transitions, lengths)
            return task.labels.text_of(paths[0].tolist())

        return transcribe

    def _write_graph(self, path: Path) -> None:
        audio, lengths = noise(_TRACED_SECONDS, self.source.sample_rate)
        inputs = {"audio": (audio, BATCH | {1: "samples"}), "lengths": (lengths, BATCH)}
        outputs = {"scores": BATCH | {1: "frames"}, "num_frames": BATCH}
        write_graph(WholeGraph(self.source.task), inputs, outputs, path)

    def _run(self, graph: Graph, audio: ndarray, lengths: ndarray) -> list[ndarray]:
        return [row[:count] for row, count in zip(*graph(audio, lengths))]

    def _description(self) -> dict[str, Any]:
        source, transitions = self.source, self.source.transitions()
        return {
            "version": FORMAT_VERSION,
            "sample_rate": source.sample_rate,
            "frame_seconds": source.task.frame_seconds(),
            "tokens": source.tokenizer.tokens,
            "word_separator": WORDSEP,
            "silent_class": source.task.criterion.silent,
            "num_replabels": source.task.criterion.num_replabels,
            "transitions": None if transitions is None else transitions.tolist(),
            "weights": source.weights,
        }


class StreamingOnnx(WholeOnnx):
    def _write_graph(self, path: Path) -> None:
        step = self.source.chunk_graph.step
        inputs = {
            "audio": (np.zeros((2, step.window_samples), np.float32), BATCH),
            "lengths": (np.full(2, step.shift_samples), BATCH),
            "state": (np.zeros((2, step.state_size), np.float32), BATCH),
        }
        outputs = dict.fromkeys(["scores", "num_frames", "next_state"], BATCH)
        write_graph(self.source.chunk_graph, inputs, outputs, path)

    def _run(self, graph: Graph, audio: ndarray, lengths: ndarray) -> list[ndarray]:
        step = self.source.chunk_graph.step
        shift, window, longest = step.shift_samples, step.window_samples, lengths.max()
        rows = [
            np.pad(row[:length], (step.frontend.lead, longest - length + window), "symmetric")
            for row, length in zip(audio, lengths)
        ]
        state = np.zeros((len(rows), step.state_size), np.float32)
        chunks = []
        for start in range(0, longest, shift):
            windows = np.stack([row[start : start + window] for row in rows])
            scores, counts, state = graph(windows, (lengths - start).clip(0, shift), state)
            chunks.append([row[:count] for row, count in zip(scores, counts)])
        return [np.concatenate(parts) for parts in zip(*chunks)]

    def _description(self) -> dict[str, Any]:
        step = self.source.chunk_graph.step
        streaming = {
            "lead_samples": step.frontend.lead,
            "window_samples": step.window_samples,
            "shift_samples": step.shift_samples,
            "state_size": step.state_size,
        }
        return super()._description() | {"streaming": streaming}
