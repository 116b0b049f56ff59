"""Time an epoch beside the loop in baseline_loop.py, at the same precision, and over ranks.

Each contender runs in a process of its own. Its first epoch warms up, and the median of the rest
counts. A CPU trains TDS on AN4 and the small conformer on LibriSpeech. A GPU trains the large
conformer and TDS on noise of LibriSpeech's lengths.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from benchmarking import Figure, hardware, record, report

from asr.reporting.records import read_records
from asr.support.parallel import available_cores

_PARTS = ["tds", "conformer", "ranks"]
_GPU_STEPS = 60  # In an epoch.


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
    epochs = [record for record in read_records(folder) if record["event"] == "epoch"]
    epochs = sorted(epochs[1:] or epochs, key=seconds_of)
    return epochs[len(epochs) // 2]


def seconds_of(epoch: dict[str, Any]) -> float:
    return epoch["timing_ms"]["train_total"] / 1e3


def beside_baseline(
    name: str, recipe: list[str], ours: dict[str, Any], device: str, threads: int, target: float
) -> Figure:
    script = str(Path(__file__).with_name("baseline_loop.py"))
    lines = run([script, "--device", device, *recipe], threads).splitlines()
    baseline = statistics.median_high(float(line.split()[0]) for line in lines[1:])
    detail = f"{baseline:.2f} s / {seconds_of(ours):.2f} s an epoch"
    return Figure(f"{name}: speed / baseline", baseline / seconds_of(ours), detail, at_least=target)


def on_cpu(args: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    def recipe(name: str, corpus: Path, *settings: str) -> list[str]:
        settings += (f"data.data_path={corpus}", f"optim.epochs={args.epochs}", *args.override)
        return ["--config", name, "--override", "evaluation.every_epochs=null", *settings]

    def epoch_of(flags: list[str], ranks: int, threads: int) -> dict[str, Any]:
        return train([*flags, "--disable_cuda"], folder, ranks, threads)

    if "tds" in args.parts:
        tds = recipe("an4/tds_ctc", args.an4)
        epoch = epoch_of(tds, 1, args.threads)
        yield beside_baseline("TDS", tds, epoch, "cpu", args.threads, target=1.5)
        shares = {name: phase["share"] for name, phase in epoch["ranks"][0]["phases"].items()}
        outside = 100 - shares["model_fwd"] - shares["bwd"]
        yield Figure("TDS: % of the step outside the model", outside, "", at_most=10)
        yield Figure(
            "TDS: % of the epoch that the phases cover", sum(shares.values()), "", at_least=95
        )

    mini = recipe("librispeech/mini_conformer", args.speech, "data.num_samples=240")
    if "conformer" in args.parts:
        # Like the baseline, it decodes its audio in each epoch.
        uncached = [*mini, "data.cache_features=false", "data.augment.speeds=[1.0]"]
        epoch = epoch_of(uncached, 1, args.threads)
        yield beside_baseline("conformer", uncached, epoch, "cpu", args.threads, target=1.3)
    if "ranks" in args.parts:
        alone = seconds_of(epoch_of(mini, 1, 1))
        # Cores that share a cache, or a host with others, are slower together than alone.
        with ThreadPoolExecutor(2) as pool:
            flags = [*mini, "--disable_cuda"]
            pair = pool.map(lambda name: seconds_of(train(flags, folder / name, 1, 1)), "ab")
            slower = max(pair)
        detail = f"{alone:.2f} s / {slower:.2f} s an epoch"
        yield Figure("conformer: 2 unrelated runs at once / 1", 2 * alone / slower, detail)
        for ranks in (count for count in (2, 4, 8) if count <= available_cores()):
            together = seconds_of(epoch_of(mini, ranks, 1))
            name, target = (
                f"conformer: {ranks} ranks / 1, of one thread",
                1.8 if ranks == 2 else None,
            )
            detail = f"{alone:.2f} s / {together:.2f} s an epoch"
            yield Figure(name, alone / together, detail, at_least=target)


def on_gpu(args: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    """The targets are an H100's."""

    def recipe(ranks: int) -> list[str]:
        seconds = args.seconds_a_gpu * ranks
        settings = librispeech_like(folder, utterances=round(_GPU_STEPS * seconds / 14))
        settings += [f"optim.batch_seconds={seconds}", "optim.epochs=2", "data.num_pieces=null"]
        settings += ["evaluation.every_epochs=null", "checkpoint.every_epochs=null", *args.override]
        return ["--config", "librispeech/conformer_ctc", "--override", *settings]

    flags, where = recipe(1), folder / "run"
    epoch = train([*flags, "--profile", f"{_GPU_STEPS - 15}:{_GPU_STEPS - 10}"], where, 1, 1)
    alone, (rank,) = epoch["audio_seconds_per_second"], epoch["ranks"]
    yield Figure("hours of audio trained a GPU hour", alone, "", at_least=3000)
    share = 100 * rank["flops_per_second"] / rank["peak_flops_per_second"]
    yield Figure("% of the peak FLOP/s", share, "")
    trace = json.loads((where / "profile/rank0.trace.json").read_text(encoding="utf-8"))
    yield Figure("% of a step with the GPU busy", busy_share(trace["traceEvents"]), "", at_least=95)
    yield beside_baseline("conformer", flags, epoch, args.device, 1, target=2)
    tds = train([*flags, "--config", "librispeech/tds_ctc"], where, 1, 1)
    yield Figure("TDS: hours of audio trained a GPU hour", tds["audio_seconds_per_second"], "")
    if (ranks := torch.cuda.device_count()) > 1:
        together = train(recipe(ranks), where, ranks, 1)["audio_seconds_per_second"]
        yield Figure(
            f"{ranks} GPUs / 1", together / alone, f"{together:,.0f} / {alone:,.0f} s a second"
        )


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
    (folder / "tokens.txt").write_text("".join(f"▁{word}\n" for word in words), encoding="utf-8")
    (folder / "lexicon.txt").write_text(
        "".join(f"{word} ▁{word}\n" for word in words), encoding="utf-8"
    )
    for seconds in range(12, 17):
        soundfile.write(folder / f"{seconds}.flac", rng.normal(0, 0.05, 16_000 * seconds), 16_000)
    for subset, size in [("train-clean-100", utterances), ("dev-clean", 2)]:
        rows = [
            {"audio": f"{seconds}.flac", "text": " ".join(rng.choice(words, 4 * seconds))}
            for seconds in rng.integers(12, 17, size)
        ]
        (folder / f"{subset}.json").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )
    files = [f"data.{name}={folder}/{name}.txt" for name in ("tokens", "lexicon")]
    return [f"data.data_path={folder}", "data.splits={}", *files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--an4", type=Path, default=Path("../shared/an4"))
    parser.add_argument("--speech", type=Path, default=Path("../shared/librispeech"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--parts", nargs="+", default=_PARTS, choices=_PARTS, help="on a CPU")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=6, choices=range(2, 100), metavar="N")
    parser.add_argument("--seconds_a_gpu", type=float, default=1200, help="of audio in a step")
    parser.add_argument("--override", nargs="*", default=[], help="such as optim.precision=fp32")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON lines file")
    args = parser.parse_args()
    device, figures = torch.device(args.device), []
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        for figure in (on_cpu if device.type == "cpu" else on_gpu)(args, Path(scratch)):
            figures.append(figure)
            record([figure], args.output)
    report(hardware(device), figures)


if __name__ == "__main__":
    main()
