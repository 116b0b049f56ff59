"""Join a split's utterances into long recordings in hard ways, beside their WER one by one.

LibriSpeech's make a recording of each chapter, and any others one of each 40. Under pink noise, the
utterances one by one are the same noisy samples, cut apart again. Time and memory are
measured at two lengths, each in a process of its own.
"""

import argparse
import functools
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from benchmarking import Figure, hardware, in_new_process, report
from numpy import ndarray

from asr import Recognizer
from asr.data import Utterance, audio
from asr.data.dataset import Data
from asr.distributed import memory
from asr.runs.folder import RunFolder
from asr.runs.run import load_config
from asr.support import flags
from asr.tasks.task import make_frontend
from asr.text.counts import ErrorCounts
from asr.text.mistakes import intervals
from asr.text.normalised import normaliser_for

_RATE = 16_000
_FILLS_BUFFERS_SECONDS = 1800  # The route holds up to this much audio on a CPU, however long it is.


def hiss(seconds: float, level: float) -> ndarray:
    return np.random.default_rng(0).normal(0, level, round(seconds * _RATE)).astype(np.float32)


def joined(gap: ndarray, quieter_db: float = 0) -> Callable[[list[ndarray]], ndarray]:
    """Every second utterance is that much quieter."""
    gains = 1, 10 ** (-quieter_db / 20)
    return lambda clips: np.concatenate(
        [part for clip, gain in zip(clips, itertools.cycle(gains)) for part in (gain * clip, gap)]
    )


_CLICK = np.resize(np.array([0.9, -0.9], np.float32), _RATE // 100)
JOINS = {
    "hiss": joined(hiss(1, 3e-3)),
    "zeros": joined(hiss(1, 0)),
    "clicks": joined(np.concatenate([hiss(0.5, 3e-4), _CLICK, hiss(0.5, 3e-4)])),
    "quieter": joined(hiss(1, 1e-4), 30),
    "loud_hiss": joined(hiss(1, 3e-2)),
    "short_hiss": joined(hiss(0.3, 3e-4)),
    "no_gap": joined(hiss(0, 0)),
    "clicks_no_gap": joined(_CLICK),
    "quieter_no_gap": joined(hiss(0, 0), 30),
    "pink_no_gap": joined(hiss(0, 0)),
}


def under_pink_noise(clips: list[ndarray]) -> list[ndarray]:
    """The clips with one unbroken noise over them, which is as loud as they are together."""
    speech = np.concatenate(clips)
    hz = np.fft.rfftfreq(len(speech), 1 / _RATE).clip(min=50)
    pink = np.fft.irfft(np.fft.rfft(hiss(len(speech) / _RATE, 1)) / np.sqrt(hz), len(speech))
    noisy = (speech + pink * speech.std() / pink.std()).astype(np.float32)
    return np.split(noisy, np.cumsum([len(clip) for clip in clips])[:-1])


def rates(
    references: Iterable[str],
    hypotheses: Iterable[str],
    plain: Callable[[str], str],
    with_intervals: bool = False,
) -> dict[str, Any]:
    """The error rates of the texts in the form that `plain` gives them."""
    counts, rows = ErrorCounts(), []
    for reference, hypothesis in zip(map(plain, references), map(plain, hypotheses), strict=True):
        counts.add_transcript(reference, hypothesis)
        rows.append({"reference": reference, "hypothesis": hypothesis})
    return counts.summary() | (intervals(rows) if with_intervals else {})


def in_recordings(utterances: list[Utterance]) -> list[list[Utterance]]:
    def chapter(utterance: Utterance) -> str:
        return utterance.id.rpartition("-")[0]

    if all(
        utterance.id.replace("-", "").isdigit() and chapter(utterance) for utterance in utterances
    ):
        in_order = sorted(utterances, key=lambda utterance: utterance.id)
        return [list(group) for _, group in itertools.groupby(in_order, chapter)]
    return [utterances[start : start + 40] for start in range(0, len(utterances), 40)]


def cost(run: Path, path: Path) -> tuple[float, float]:
    """The seconds that transcribing takes, and the process's peak memory."""
    recognizer = Recognizer.load(run, device="cpu")
    recognizer.transcribe(np.concatenate([hiss(1, 0.1), hiss(1, 0.001)]), _RATE)
    started = time.perf_counter()
    recognizer.transcribe(path)
    return time.perf_counter() - started, memory.peak_mb(torch.device("cpu"))


def growth(run: Path, recording: np.ndarray) -> list[Figure]:
    costs, least = [], math.ceil(_FILLS_BUFFERS_SECONDS * _RATE / len(recording))
    for copies in (least, 10 * least):
        with tempfile.NamedTemporaryFile(suffix=".flac") as file:
            with soundfile.SoundFile(file.name, "w", _RATE, 1) as sound:
                for _ in range(copies):
                    sound.write(recording)
            costs.append(in_new_process(cost, run, Path(file.name)))
    (short, small), (long, large) = costs
    length = f"{least * len(recording) / _RATE / 60:.1f} minutes"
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
    parser.add_argument("--joins", nargs="+", choices=JOINS, default=list(JOINS))
    parser.add_argument("--utterances", type=int, help="the first of each recording; default: all")
    parser.add_argument("--vad", choices=["silero"])
    parser.add_argument("--normalised", action="store_true", help="score without case or marks")
    parser.add_argument("--only_errors", action="store_true", help="leave out time and memory")
    flags.OVERRIDE(parser)
    args = parser.parse_args()
    config = load_config(RunFolder(args.run).config, args.override)
    corpus = Data(config.data, config.seed).utterance_splits("This benchmark").usable(args.split)
    groups = [group[: args.utterances] for group in in_recordings(list(corpus))]
    clips = [[audio.load(utterance.audio, _RATE) for utterance in group] for group in groups]
    texts = [" ".join(utterance.text for utterance in group) for group in groups]

    recognizer, figures = Recognizer.load(args.run, device="cpu", vad=args.vad), []
    longest = make_frontend(config).window_seconds or 3600
    uncut = Recognizer.load(args.run, device="cpu", window_seconds=longest)

    plain = normaliser_for(config.data.text.language).apply if args.normalised else str

    def wer(hypotheses: Iterable[str]) -> float:
        return rates(texts, hypotheses, plain)["wer"]

    @functools.cache
    def one_by_one(is_noisy: bool) -> tuple[list[list[ndarray]], float]:
        heard = list(map(under_pink_noise, clips)) if is_noisy else clips
        found = list(map(str, uncut.transcribe_many(itertools.chain(*heard), _RATE)))
        said = (utterance.text for utterance in itertools.chain(*groups))
        alone = rates(said, found, plain, with_intervals=True)
        low, high = alone["wer_interval"]
        print(f"Each scored by itself: {alone['wer']:.2f}% ({low:.1f}-{high:.1f})", flush=True)
        transcripts = iter(found)
        return heard, wer(" ".join(itertools.islice(transcripts, len(g))) for g in heard)

    print(f"{len(texts)} recordings, {sum(len(text.split()) for text in texts):,} words")
    for name in args.joins:
        heard, alone = one_by_one(name.startswith("pink"))
        together = wer(map(str, recognizer.transcribe_many(map(JOINS[name], heard), _RATE)))
        detail = f"{together:.2f}% joined, {alone:.2f}% one by one"
        print(f"{name}: {detail}", flush=True)
        figures.append(Figure(f"WER points lost, with {name}", together - alone, detail, 1.5))
    for name, level in ("zeros", 0), ("hiss", 0.03):
        words = recognizer.transcribe(hiss(60, level), _RATE).words
        figures.append(Figure(f"words in a minute of {name}", len(words), "", 0))
    if not args.only_errors:
        figures += growth(args.run, JOINS["hiss"](list(itertools.chain(*clips))[:130]))
    report(f"{args.run} on {hardware(torch.device('cpu'))}", figures)


if __name__ == "__main__":
    main()
