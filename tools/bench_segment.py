"""Segment a speaker's utterances joined, with a tenth missing from the text and a tenth unspoken.

    python tools/bench_segment.py --checkpoint_path RUN --manifest ../shared/librispeech/test.json

Then the same for ten speakers in one recording, for the time and the memory. A word's true time is
that of a forced alignment of its own utterance, which is found for the first speaker.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch
from benchmarking import Figure, Row, hardware, read_rows, report
from rapidfuzz.distance import Levenshtein

from asr import Recognizer
from asr.data import audio
from asr.data.utterance import Audio

RATE = 16_000


class Said(NamedTuple):
    """An utterance that is in both the text and the recording."""

    row: Row
    start: float
    end: float


def join(rows: list[Row], folder: Path, seed: int) -> list[Said]:
    """Write talk.wav and talk.txt. The first utterance is one that the text lacks."""
    tenth = round(len(rows) / 10)
    chosen = random.Random(seed).sample(range(1, len(rows)), 2 * tenth - 1)
    unwritten, unspoken = {0, *chosen[tenth:]}, set(chosen[:tenth])
    said = []
    with soundfile.SoundFile(folder / "talk.wav", "w", RATE, 1) as file:
        for number, row in enumerate(rows):
            if number not in unspoken:
                start = file.frames / RATE
                file.write(audio.load(Audio(row["audio"]), RATE))
                said += [] if number in unwritten else [Said(row, start, file.frames / RATE)]
    texts = [row["text"] for number, row in enumerate(rows) if number not in unwritten]
    (folder / "talk.txt").write_text(" ".join(texts), encoding="utf-8")
    return said


def segment(run: str, folder: Path) -> tuple[list[Row], float, float]:
    """The manifest, the seconds, and the most memory in MB."""
    command = [sys.executable, "-m", "asr.segment", "--checkpoint_path", run, "--overwrite"]
    started, manifest = time.perf_counter(), folder / "talk.json"
    process = subprocess.Popen([*command, str(folder / "talk.wav"), "--output", str(manifest)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("asr.segment failed.")
    return read_rows(manifest), time.perf_counter() - started, usage.ru_maxrss / 1024


def kept_share(segments: list[Row], said: list[Said]) -> float:
    starts, ends = np.array([(s["offset"], s["offset"] + s["duration"]) for s in segments]).T
    shared = (np.minimum(ends, own.end) - np.maximum(starts, own.start) for own in said)
    return float(sum(part.clip(0).sum() for part in shared) / sum(s.end - s.start for s in said))


def right_share(segments: list[Row], said: list[Said], recognizer: Recognizer) -> float:
    """Of the segments' words, those that are said inside their segment, in that order."""
    words = [
        (word.word, own.start + word.start, own.start + word.end)
        for own in said
        for word in recognizer.align(own.row["audio"], own.row["text"], every_word=True).words
    ]
    right = total = 0
    for row in segments:
        first, last = row["offset"] - 0.02, row["offset"] + row["duration"] + 0.02
        inside = [word for word, start, end in words if first <= start and end <= last]
        blocks = Levenshtein.editops(row["text"].split(), inside).as_matching_blocks()
        right, total = right + sum(b.size for b in blocks), total + len(row["text"].split())
    return right / total


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoint_path", required=True)
    parser.add_argument("--manifest", type=Path, required=True)
    parser.add_argument("--speakers", type=int, default=10, help="in the long recording")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = read_rows(args.manifest)
    rows = [row | {"audio": str((args.manifest.parent / row["audio"]).resolve())} for row in rows]
    speakers = list(dict.fromkeys(row["speaker"] for row in rows))
    figures, measured = [], []
    for count in dict.fromkeys([1, args.speakers]):
        with tempfile.TemporaryDirectory() as name:
            own = [row for row in rows if row["speaker"] in speakers[:count]]
            said = join(own, Path(name), args.seed)
            length = soundfile.info(Path(name) / "talk.wav").duration
            segments, seconds, memory = segment(args.checkpoint_path, Path(name))
        measured.append((length, seconds, memory))
        detail = f"{length / 60:.1f} minutes in {seconds:.0f} s and {memory:.0f} MB"
        share = 100 * kept_share(segments, said)
        figures.append(Figure(f"% of the speech kept, {count}", share, detail, at_least=90))
        if count == 1:
            share = 100 * right_share(segments, said, Recognizer.load(args.checkpoint_path))
            figures.append(Figure("% of the words in their segment", share, "", at_least=98))
    length, seconds, memory = np.divide(measured[-1], measured[0])
    detail = f"{length:.1f} times the length"
    figures.append(
        Figure("time for 10 times the length", 10 * seconds / length, detail, at_most=11)
    )
    figures.append(Figure("memory, long over short", memory, detail, at_most=2))
    report(hardware(torch.device("cpu")), figures)


if __name__ == "__main__":
    main()
