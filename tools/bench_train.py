"""Time a CPU's epoch beside the loop in baseline_loop.py, at the same precision, and over ranks.

Each contender runs in a process of its own. Its first epoch warms up, and the median of the rest
counts. TDS trains on AN4, and the small conformer on LibriSpeech. bench_gpu.py times a GPU.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from benchmarking import Figure, hardware, our_epochs, report, stock_epochs

from asr.support.parallel import available_cores

_PARTS = ["tds", "conformer", "ranks"]


def train(flags: list[str], folder: Path, ranks: int, threads: int) -> dict[str, Any]:
    """The record of the median epoch."""
    epochs = sorted(our_epochs(flags, folder, ranks, threads)[1:], key=seconds_of)
    return epochs[len(epochs) // 2]


def seconds_of(epoch: dict[str, Any]) -> float:
    return epoch["timing_ms"]["train_total"] / 1e3


def beside_baseline(
    name: str, recipe: list[str], ours: dict[str, Any], threads: int, target: float
) -> Figure:
    epochs = stock_epochs(recipe, threads)[1:]
    baseline = statistics.median_high(epoch["train_ms"] for epoch in epochs) / 1e3
    detail = f"{baseline:.2f} s / {seconds_of(ours):.2f} s an epoch"
    return Figure(f"{name}: speed / baseline", baseline / seconds_of(ours), detail, at_least=target)


def measure(args: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    def recipe(name: str, corpus: Path, *settings: str) -> list[str]:
        settings += (f"data.data_path={corpus}", f"optim.epochs={args.epochs}", *args.override)
        return ["--config", name, "--override", "evaluation.every_epochs=null", *settings]

    def epoch_of(flags: list[str], ranks: int, threads: int) -> dict[str, Any]:
        return train([*flags, "--disable_cuda"], folder, ranks, threads)

    if "tds" in args.parts:
        # Like the baseline, it joins no utterances.
        unjoined = "data.augment.join_probability=0", "optim.batch_size=32"
        tds = recipe("an4/tds_ctc", args.an4, *unjoined)
        epoch = epoch_of(tds, 1, args.threads)
        yield beside_baseline("TDS", tds, epoch, args.threads, target=1.5)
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
        yield beside_baseline("conformer", uncached, epoch, args.threads, target=1.3)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--an4", type=Path, default=Path("../shared/an4"))
    parser.add_argument("--speech", type=Path, default=Path("../shared/librispeech"))
    parser.add_argument("--parts", nargs="+", default=_PARTS, choices=_PARTS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=6, choices=range(2, 100), metavar="N")
    parser.add_argument("--override", nargs="*", default=[], help="such as optim.precision=fp32")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON lines file")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        figures = list(measure(args, Path(scratch)))
    report(hardware(torch.device("cpu")), figures, args.output)


if __name__ == "__main__":
    main()
