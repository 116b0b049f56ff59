"""Stream an hour of a manifest's speech on one thread, and compare its end with its start."""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from benchmarking import Figure, hardware, report

from asr import Recognizer
from asr.data import Audio, audio
from asr.distributed import memory
from asr.support.files import read_lines
from asr.text.counts import ErrorCounts

CPU = torch.device("cpu")
CHUNK_SECONDS, PIECE_SECONDS = 0.64, 0.08


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--manifest", type=Path, required=True, help="with `audio` and `text`")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--lm", help="search with this language model")
    args = parser.parse_args()
    torch.set_num_threads(1)
    overrides = [f"decode.lm={json.dumps(args.lm)}"] if args.lm else []
    recognizer = Recognizer.load(args.run, device=CPU, beam=bool(args.lm), overrides=overrides)
    rows = [json.loads(line) for _, line in read_lines(args.manifest)]
    rate, size = recognizer.sample_rate, round(CHUNK_SECONDS * recognizer.sample_rate)
    recognizer.stream().feed(np.zeros(2 * rate))  # Compiles the kernels.

    stream, held = recognizer.stream(chunk_seconds=CHUNK_SECONDS), np.empty(0, np.float32)
    seconds: list[float] = []
    peaks, said = [], []
    for row in itertools.cycle(rows):
        held = np.concatenate(
            [held, audio.load(Audio(str(args.manifest.parent / row["audio"])), rate)]
        )
        said.append(row["text"])
        while len(held) >= size:
            started = time.perf_counter()
            for piece in np.array_split(held[:size], round(CHUNK_SECONDS / PIECE_SECONDS)):
                stream.feed(piece)
            seconds.append(time.perf_counter() - started)
            peaks.append(memory.peak_mb(CPU))
            held = held[size:]
        if len(seconds) * CHUNK_SECONDS >= 60 * args.minutes:
            break
    stream.feed(held)
    counts, transcript = ErrorCounts(), stream.finish()
    counts.add_transcript(" ".join(said), transcript)

    sixth = len(seconds) // 6
    first, last = statistics.median(seconds[:sixth]), statistics.median(seconds[-sixth:])
    figures = [
        Figure(
            "audio time / computing time",
            CHUNK_SECONDS / statistics.mean(seconds),
            f"{1000 * max(seconds):.0f} ms for the slowest chunk",
            at_least=20,
        ),
        Figure(
            "a chunk's time, last sixth / first",
            last / first,
            f"{1000 * last:.1f} ms / {1000 * first:.1f} ms",
            1.2,
        ),
        Figure(
            "peak memory, at the end / after a sixth",
            peaks[-1] / peaks[sixth],
            f"{peaks[-1]:.0f} MB / {peaks[sixth]:.0f} MB",
            1.05,
        ),
        Figure("CER", counts.summary()["cer"], f"in {len(transcript.utterances)} utterances"),
    ]
    report(f"{args.run}, {hardware(CPU)}", figures)


if __name__ == "__main__":
    main()
