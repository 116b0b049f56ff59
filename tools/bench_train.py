"""Time an AN4 epoch beside the loop in baseline_loop.py, and over ranks.

Each contender runs in a process of its own. Its first epoch warms up, and the median of the rest
counts. On a GPU it also measures how busy the device is with the LibriSpeech recipe.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from benchmarking import Figure, hardware, report

from asr.data.parallel import available_cores


def run(words: list[str], threads: int) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def train(flags: list[str], folder: Path, ranks: int, threads: int) -> dict[str, Any]:
    """The record of the median epoch."""
    where = ["--checkpoint_path", str(folder), "--world_size", str(ranks), "--overwrite"]
    run(["-m", "asr.train", *where, *flags], threads)
    records = [json.loads(line) for line in (folder / "metrics.jsonl").open()]
    epochs = [record for record in records if record["event"] == "epoch"]
    epochs = sorted(epochs[1:] or epochs, key=seconds_of)
    return epochs[len(epochs) // 2]


def seconds_of(epoch: dict[str, Any]) -> float:
    return epoch["timing_ms"]["train_total"] / 1e3


def compare(recipe: list[str], device: torch.device, folder: Path, threads: int) -> list[Figure]:
    on_cpu = device.type == "cpu"
    flags = [*recipe, *["--disable_cuda"] * on_cpu]
    lines = run(
        [str(Path(__file__).with_name("baseline_loop.py")), "--device", device.type, *recipe],
        threads,
    )
    baseline = statistics.median_high(float(line.split()[0]) for line in lines.splitlines()[1:])
    epoch = train(flags, folder, 1, threads)
    ours, shares = (
        seconds_of(epoch),
        {k: v["share"] for k, v in epoch["ranks"][0]["phases"].items()},
    )
    figures = [
        Figure(
            "speed / baseline",
            baseline / ours,
            f"{baseline:.2f} s / {ours:.2f} s an epoch",
            at_least=1.5,
        ),
        Figure(
            "% of the step outside the model",
            100 - shares["model_fwd"] - shares["bwd"],
            "",
            10 if on_cpu else None,
        ),
        Figure("% of the epoch that the phases cover", sum(shares.values()), "", at_least=95),
    ]
    most = available_cores() if on_cpu else torch.cuda.device_count()
    counts = [ranks for ranks in (2, 4, 8) if ranks <= most]
    alone = seconds_of(train(flags, folder, 1, 1)) if counts and on_cpu else ours
    for ranks in counts:
        together = seconds_of(train(flags, folder, ranks, 1))
        target = 1.7 if ranks == 2 and on_cpu else None
        detail = f"{alone:.2f} s / {together:.2f} s an epoch"
        figures.append(
            Figure(f"{ranks} ranks / 1, of one thread", alone / together, detail, at_least=target)
        )
    return figures


def busy_share(events: list[dict[str, Any]]) -> float:
    """The percentage of a trace, from its first kernel to its last, in which some kernel ran."""
    spans = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") == "kernel")
    busy, reached = 0.0, spans[0][0]
    for start, end in spans:
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return 100 * busy / (reached - spans[0][0])


def librispeech_like(folder: Path, utterances: int) -> list[str]:
    """Overrides for the LibriSpeech recipe: noise of its lengths, with 1,000 pieces at its rate."""
    rng = np.random.default_rng(0)
    words = [f"w{number}" for number in range(1000)]
    (folder / "tokens.txt").write_text("".join(f"▁{word}\n" for word in words))
    (folder / "lexicon.txt").write_text("".join(f"{word} ▁{word}\n" for word in words))
    for seconds in range(12, 17):
        soundfile.write(folder / f"{seconds}.flac", rng.normal(0, 0.05, 16_000 * seconds), 16_000)
    for subset, size in [("train-clean-100", utterances), ("dev-clean", 2)]:
        rows = [
            {"audio": f"{seconds}.flac", "text": " ".join(rng.choice(words, 4 * seconds))}
            for seconds in rng.integers(12, 17, size)
        ]
        (folder / f"{subset}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = [f"data.{name}={folder}/{name}.txt" for name in ("tokens", "lexicon")]
    return [f"data.data_path={folder}", *files, "optim.epochs=1"]


def device_busy(folder: Path) -> Figure:
    recipe = ["--config", "librispeech/tds_ctc", "--override", *librispeech_like(folder, 6000)]
    train([*recipe, "--profile", "50:60"], folder / "run", 1, 1)
    trace = json.loads((folder / "run/profile/rank0.trace.json").read_text())
    name = "% of a LibriSpeech step with the GPU busy"
    return Figure(name, busy_share(trace["traceEvents"]), "on noise of its lengths", at_least=95)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--an4", type=Path, default=Path("../shared/an4"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=6, choices=range(2, 100), metavar="N")
    parser.add_argument("--override", nargs="*", default=[], help="such as optim.precision=bf16")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON lines file")
    args = parser.parse_args()
    device = torch.device(args.device)
    torch.set_num_threads(args.threads)
    recipe, corpus = ["--config", "an4/tds_ctc", "--override", f"optim.epochs={args.epochs}"], "AN4"
    with tempfile.TemporaryDirectory() as scratch:
        if args.an4.is_dir():
            recipe.append(f"data.data_path={args.an4}")
        else:
            corpus = f"synthetic digits ({args.an4} is absent)"
            recipe += ["data.dataset=digits", f"data.data_path={scratch}/digits"]
        figures = compare([*recipe, *args.override], device, Path(scratch) / "run", args.threads)
        if device.type == "cuda":
            figures.append(device_busy(Path(scratch)))
    report(f"{corpus} on {hardware(device)}", figures, args.output)


if __name__ == "__main__":
    main()
