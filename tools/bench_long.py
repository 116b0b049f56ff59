"""Transcribe a split's files one by one, joined with pauses into one recording, and ten times that.

Each length runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import torch
from benchmarking import Figure, hardware, report

from asr import Recognizer
from asr.data import audio
from asr.data.dataset import Data
from asr.distributed import memory
from asr.system.config import load_config
from asr.text.counts import ErrorCounts

_RATE = 16_000
# Seconds, and the deviation of the noise in them.
_PAUSES = {"0.5 s of zeros": (0.5, 0.0), "1 s of hiss": (1.0, 3e-4), "0.3 s of hiss": (0.3, 3e-4)}


def wer(references: list[str], hypotheses: list[str]) -> float:
    counts = ErrorCounts()
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        counts.add_transcript(reference, hypothesis)
    return counts.summary()["wer"]


def joined(clips: list[np.ndarray], seconds: float, noise: float) -> np.ndarray:
    rng = np.random.default_rng(0)
    pauses = rng.normal(0, noise, (len(clips), round(seconds * _RATE))).astype(np.float32)
    return np.concatenate([part for pair in zip(clips, pauses) for part in pair])


def cost(run: Path, path: Path) -> tuple[float, float]:
    """The seconds that transcribing takes, and the process's peak memory."""
    recognizer = Recognizer.load(run, device="cpu")
    recognizer.transcribe(np.random.default_rng(0).normal(0, 0.1, _RATE))
    started = time.perf_counter()
    recognizer.transcribe(path)
    return time.perf_counter() - started, memory.peak_mb(torch.device("cpu"))


def growth(run: Path, recording: np.ndarray) -> list[Figure]:
    costs = []
    for copies in (1, 10):
        with tempfile.NamedTemporaryFile(suffix=".flac") as file:
            with soundfile.SoundFile(file.name, "w", _RATE, 1) as sound:
                for _ in range(copies):
                    sound.write(recording)
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                costs.append(pool.submit(cost, run, Path(file.name)).result())
    (short, small), (long, large) = costs
    length = f"{len(recording) / _RATE / 60:.1f} minutes"
    return [
        Figure(
            "time at 10 times the length",
            long / short,
            f"{long:.1f} s / {short:.1f} s for {length}",
            12,
        ),
        Figure(
            "memory at 10 times the length", large / small, f"{large:.0f} MB / {small:.0f} MB", 1.1
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--only_errors", action="store_true", help="leave out time and memory")
    args = parser.parse_args()
    config = load_config(args.run / "config.json")
    corpus = Data(config.data, config.seed).utterance_splits("This benchmark").usable(args.split)
    clips, texts = (
        [audio.load(utterance.audio, _RATE) for utterance in corpus],
        [utterance.text for utterance in corpus],
    )
    recognizer = Recognizer.load(args.run, device="cpu")
    alone, figures = wer(texts, [recognizer.transcribe(clip, _RATE) for clip in clips]), []
    for name, pause in _PAUSES.items():
        together = wer([" ".join(texts)], [recognizer.transcribe(joined(clips, *pause), _RATE)])
        detail = f"{together:.2f}% joined, {alone:.2f}% one by one"
        figures.append(Figure(f"WER points lost, with {name}", together - alone, detail, 3))
    if not args.only_errors:
        figures += growth(args.run, joined(clips, *_PAUSES["1 s of hiss"]))
    report(f"{args.run} on {hardware(torch.device('cpu'))}", figures)


if __name__ == "__main__":
    main()
