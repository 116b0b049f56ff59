"""Time `librispeech/conformer_ctc` on a GPU: the stock loop, our eager step, and our graphs.

Each trains in a process of its own, with its loader, on FLAC files of noise with LibriSpeech's
lengths. The first epochs warm up, and the median of the next three counts. In one more epoch the
device is held back while the host launches, so that CUDA events time its own work alone. The busy
share is that time over an ordinary epoch's. The targets are an H100's.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import torch
from benchmarking import (
    Figure,
    callback_flag,
    hardware,
    hold_device,
    our_epochs,
    record,
    report,
    stock_epochs,
)

from asr import Callback, Trainer
from asr.reporting.timing import RankTime, audio_speed

_PARTS = ["graphs", "eager", "stock", "tds", "ranks"]
_STEPS = 50  # In an epoch.
_TIMED_EPOCHS = 3
_WARM_EPOCHS = 4  # By then a rank has met nearly all shapes twice.
_FILES, _PIECES, _PIECES_A_SECOND = 200, 1024, 4
_WORKING_PHASES = ("features", "model_fwd", "crit_fwd", "bwd", "optim", "metrics")


class HoldLastEpoch(Callback):
    def on_epoch_start(self, trainer: Trainer) -> None:
        if trainer.progress.epoch + 1 == trainer.config.optim.epochs:
            hold_device(trainer.timers)


def median_epoch(epochs: list[RankTime]) -> RankTime:
    """The median of the timed epochs, which come before the held one."""
    timed = sorted(epochs[-1 - _TIMED_EPOCHS : -1], key=lambda epoch: audio_speed([epoch]))
    return timed[len(timed) // 2]


def busy_share(ordinary: RankTime, held: RankTime) -> float:
    """In percent. Both epochs have the same audio."""
    working = sum(held["phases"][phase]["share"] for phase in _WORKING_PHASES)
    return working * held["train_ms"] / ordinary["train_ms"]


def measure(args: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    def recipe(name: str, epochs: int, *settings: str, ranks: int = 1) -> list[str]:
        seconds = args.seconds_a_gpu * ranks
        corpus = librispeech_like(folder / f"corpus{ranks}", _STEPS * seconds)
        settings += (f"optim.batch_seconds={seconds}", f"optim.epochs={epochs}", *corpus)
        settings += ("evaluation.every_epochs=null", "checkpoint.every_epochs=null", *args.override)
        return ["--config", f"librispeech/{name}", "--override", *settings]

    def ours(name: str, *settings: str, ranks: int = 1) -> list[list[RankTime]]:
        settings += (callback_flag(HoldLastEpoch), "log.timing_table=true")  # That counts FLOPs.
        flags = recipe(name, _WARM_EPOCHS + _TIMED_EPOCHS + 1, *settings, ranks=ranks)
        with tempfile.TemporaryDirectory() as run:
            records = our_epochs(flags, Path(run), ranks, threads=1)
        if fallbacks := records[-1]["ranks"][0]["fallbacks"]:
            raise SystemExit(f"{name} took a slow path: {fallbacks}")
        return [record["ranks"] for record in records]

    speeds: dict[str, float] = {}
    ours_timed: RankTime | None = None
    for name in (part for part in ("graphs", "eager", "stock") if part in args.parts):
        if name == "stock":
            flags = recipe("conformer_ctc", 1 + _TIMED_EPOCHS + 1)
            epochs = stock_epochs(["--device", "cuda", "--hold_last_epoch", *flags], threads=1)
        else:
            key = f"optim.cuda_graphs={json.dumps(name == 'graphs')}"
            epochs = [first for (first,) in ours("conformer_ctc", key)]
            ours_timed = median_epoch(epochs)
        speeds[name] = audio_speed([median_epoch(epochs)])
        yield from figures_of(name, epochs, ours_timed)
    for name, least in [("stock", 2.5), ("eager", None)]:
        if {"graphs", name} <= speeds.keys():
            ratio = speeds["graphs"] / speeds[name]
            yield Figure(f"graphs: speed / {name}", ratio, "", at_least=least)
    if "tds" in args.parts:
        epoch = median_epoch([first for (first,) in ours("tds_ctc")])
        yield Figure("TDS: audio hours a GPU hour", audio_speed([epoch]), "")
    if "ranks" in args.parts and "graphs" in speeds and (ranks := torch.cuda.device_count()) > 1:
        by_rank = zip(*ours("conformer_ctc", "optim.cuda_graphs=true", ranks=ranks))
        together = audio_speed([median_epoch(list(epochs)) for epochs in by_rank])
        detail = f"{together:,.0f} audio hours an hour"
        yield Figure(f"{ranks} GPUs / 1", together / speeds["graphs"], detail)


def figures_of(name: str, epochs: list[RankTime], counted: RankTime | None) -> Iterator[Figure]:
    """`counted` is an epoch of the same model and corpus whose FLOPs have been counted."""
    epoch = median_epoch(epochs)
    least_speed, least_busy = (20_000, 95) if name == "graphs" else (None, None)
    speed, each = audio_speed([epoch]), [f"{audio_speed([one]):,.0f}" for one in epochs[:-1]]
    detail = f"by epoch {'; '.join(each)}"
    yield Figure(f"{name}: audio hours a GPU hour", speed, detail, at_least=least_speed)
    if counted:
        peak = counted["peak_flops_per_second"]
        share = 100 * counted["flops_per_second"] / peak * speed / audio_speed([counted])
        yield Figure(f"{name}: % of the card's peak", share, f"of {peak / 1e12:.0f} TFLOP/s")
    busy, detail = busy_share(epoch, epochs[-1]), f"of {epoch['train_ms'] / 1e3:.2f} s an epoch"
    yield Figure(f"{name}: % of the time busy", busy, detail, at_least=least_busy)


def librispeech_like(folder: Path, total_seconds: float) -> list[str]:
    """Write a corpus, unless it is there, and return the overrides that read it.

    As in LibriSpeech, four in five utterances last from 12 to 16.5 s, and the others from 2 s.
    """
    files = [f"data.{name}={folder}/{name}.txt" for name in ("tokens", "lexicon")]
    overrides = [f"data.data_path={folder}", "data.splits={}", "data.num_pieces=null", *files]
    if folder.exists():
        return overrides
    folder.mkdir()
    rng, words = np.random.default_rng(0), [f"w{number}" for number in range(_PIECES)]
    (folder / "tokens.txt").write_text("".join(f"▁{word}\n" for word in words), encoding="utf-8")
    (folder / "lexicon.txt").write_text(
        "".join(f"{word} ▁{word}\n" for word in words), encoding="utf-8"
    )
    lengths = np.interp(np.linspace(0, 1, _FILES), [0, 0.2, 1], [2, 12, 16.5])
    for number, seconds in enumerate(lengths):
        soundfile.write(
            folder / f"{number}.flac", rng.normal(0, 0.02, int(16_000 * seconds)), 16_000
        )
    for subset, size in [("train-clean-100", total_seconds / lengths.mean()), ("dev-clean", 2)]:
        rows = [
            {
                "audio": f"{number}.flac",
                "text": " ".join(
                    rng.choice(words, rng.poisson(_PIECES_A_SECOND * lengths[number]))
                ),
            }
            for number in rng.integers(_FILES, size=int(size))
        ]
        (folder / f"{subset}.json").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )
    return overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=_PARTS, choices=_PARTS)
    parser.add_argument("--seconds_a_gpu", type=float, default=1200, help="of audio in a step")
    parser.add_argument("--override", nargs="*", default=[], help="such as optim.precision=fp16")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON lines file")
    args, figures = parser.parse_args(), []
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here. tools/bench_train.py times a CPU.")
    with tempfile.TemporaryDirectory() as scratch:
        for figure in measure(args, Path(scratch)):
            figures.append(figure)
            record([figure], args.output)
    report(hardware(torch.device("cuda")), figures)


if __name__ == "__main__":
    main()
