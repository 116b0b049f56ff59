"""Measure the peak memory of `asr.lm` on a large synthetic text.

Its words are drawn one by one from a Zipf law, so it has more different n-grams than real text.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from benchmarking import Figure, hardware, report

VOCABULARY, SENTENCE, BLOCK = 500_000, 20, 10**6


def write_text(path: Path, words: int) -> None:
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    names = np.array(["".join(row) for row in rng.choice(letters, (VOCABULARY, 6))], object)
    bounds = np.cumsum(1 / np.arange(1, VOCABULARY + 1) ** 1.1)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(-(-words // BLOCK)):
            drawn = names[bounds.searchsorted(rng.random(BLOCK) * bounds[-1])]
            file.writelines(" ".join(row) + "\n" for row in drawn.reshape(-1, SENTENCE).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to asr.lm.")
    parser.add_argument("--words", type=int, default=10**8, help="default: %(default)s")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        text, lm = Path(folder) / "text", Path(folder) / "lm.arpa"
        write_text(text, args.words)
        started = time.perf_counter()
        command = [sys.executable, "-m", "asr.lm", "--text", str(text), "--output", str(lm), *flags]
        subprocess.run(command, check=True)
        minutes, written = (time.perf_counter() - started) / 60, lm.stat().st_size
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    figures = [
        Figure("peak memory, GB", peak / 1e9, f"{args.words:,} words, {minutes:.1f} minutes", 8),
        Figure("peak memory / ARPA file", peak / written, f"{written / 1e9:.2f} GB"),
    ]
    report(hardware(torch.device("cpu")), figures)


if __name__ == "__main__":
    main()
