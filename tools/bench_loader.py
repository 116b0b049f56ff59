"""Measure what the loader costs: a worker's CPU time, the reads of a Parquet corpus, and /dev/shm.

The audio is real speech, written anew in each format. Linux only.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import torch
from benchmarking import Figure, Row, hardware, read_rows, report

from asr.config import Config
from asr.data import audio
from asr.data.audio import parquet
from asr.data.audio.resampling import LOWEST_RATE
from asr.data.batching.loader import Loader, update_refs
from asr.data.batching.updates import Updates
from asr.data.dataset import Data
from asr.data.epochs import plan_updates
from asr.data.utterance import Audio
from asr.runs.run import load_config
from asr.support import cli

# Each format's suffix, rate and channels.
_FORMATS = {
    "48 kHz stereo MP3": ("mp3", 48_000, 2),
    "16 kHz FLAC": ("flac", 16_000, 1),
    "16 kHz Opus": ("opus", 16_000, 1),
}
_FILES, _REPEATS, _ROUNDS = 100, 5, 3
_ROWS_A_GROUP = 100  # As Hugging Face writes audio.


def overrides_for(folder: Path, dataset: str, batch_seconds: float) -> list[str]:
    data = {"dataset": dataset, "data_path": str(folder), "cache_dir": str(folder / "cache")}
    return [f"data={json.dumps(data)}", f"optim.batch_seconds={batch_seconds}"]


def write_files(folder: Path, manifest: Path, suffix: str, rate: int, channels: int) -> None:
    folder.mkdir()
    lines = []
    for number, row in enumerate(read_rows(manifest)[:_FILES]):
        samples = audio.load(Audio(str(manifest.parent / row["audio"])), rate)
        kind = {"format": "OGG", "subtype": "OPUS"} if suffix == "opus" else {}
        both = np.stack([samples, 0.7 * np.roll(samples, 3)][:channels], 1)
        soundfile.write(folder / f"{number}.{suffix}", both, rate, **kind)
        lines += [
            json.dumps({"id": f"{number}-{n}", "audio": f"{number}.{suffix}", "text": row["text"]})
            for n in range(_REPEATS)
        ]
    for split, chosen in [("train", lines), ("validation", lines[:1])]:
        (folder / f"{split}.json").write_text("\n".join(chosen), encoding="utf-8")


def rounded_updates(folder: Path) -> Updates:
    config = load_config("librispeech/conformer_ctc", overrides_for(folder, "manifest", 1200))
    return replace(plan_updates(Data(config.data, 0), config, 0), rounded=True)


def time_a_worker(folder: Path) -> float:
    """Return one worker's CPU seconds for an hour of audio."""
    updates = rounded_updates(folder)
    with contextlib.closing(Loader(updates, 1, torch.device("cpu"))) as loader:
        seconds = sum(batches[0].seconds for batches in loader.load(update_refs([updates])))
        (worker,) = multiprocessing.active_children()
        ticks = Path(f"/proc/{worker.pid}/stat").read_text(encoding="utf-8").split()[13:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") / seconds * 3600


def worker_figures(scratch: Path, manifest: Path) -> Iterator[Figure]:
    for name, (suffix, rate, channels) in _FORMATS.items():
        write_files(scratch / suffix, manifest, suffix, rate, channels)
        seconds = statistics.median(time_a_worker(scratch / suffix) for _ in range(_ROUNDS))
        yield Figure(f"a worker's CPU seconds for an hour of {name}", seconds, "")


def shared_memory_figure(folder: Path, num_ranks: int) -> Figure:
    """The most that one rank's workers have there while they run ahead, for all ranks."""
    updates = rounded_updates(folder)
    before = shutil.disk_usage("/dev/shm").used
    with contextlib.closing(Loader(updates, 8, torch.device("cpu"))) as loader:
        most = max(shutil.disk_usage("/dev/shm").used for _ in loader.load(update_refs([updates])))
    gigabytes = num_ranks * max(most - before, 0) / 1e9
    return Figure(f"GB of /dev/shm for {num_ranks} ranks", gigabytes, "", at_most=8)


def write_parquet(folder: Path, rows: list[Row], hours: float) -> None:
    """The manifest's lengths in its order, so that a row group holds one or two speakers."""

    def silent_row(seconds: float) -> Row:
        samples = np.zeros(round(LOWEST_RATE * seconds), np.int16)
        soundfile.write(content := io.BytesIO(), samples, LOWEST_RATE, format="FLAC")
        return {"audio": {"bytes": content.getvalue()}, "text": "a"}

    table = [silent_row(row["duration"]) for row in rows]
    table *= round(3600 * hours / sum(row["duration"] for row in rows))
    pq.write_table(pa.Table.from_pylist(table), folder / "train.parquet", _ROWS_A_GROUP)
    pq.write_table(pa.Table.from_pylist([silent_row(0.123)]), folder / "validation.parquet")


def parquet_reads(config: Config, num_ranks: int) -> tuple[float, float]:
    """How often the ranks read each row group in an epoch, and the padded audio over the audio."""
    data = Data(config.data, 0)
    row_groups, padded = data.examples("train", training=True).row_groups, 0.0
    assert row_groups is not None
    with mock.patch.object(parquet, "_read_column", wraps=parquet._read_column) as reading:
        for rank in range(num_ranks):
            updates, kept = plan_updates(data, config, 0, rank, num_ranks), parquet.RowGroups()
            for number in range(len(updates)):
                parts = updates.request(number, kept).positions
                padded += sum(len(part) * updates.seconds[part].max(initial=0) for part in parts)
    return reading.call_count / len(set(row_groups)), padded / updates.seconds.sum()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=Path("../shared/librispeech/train.json"))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hours", type=float, default=300, help="of the Parquet corpus")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        figures = list(worker_figures(scratch, args.manifest))
        figures.append(shared_memory_figure(scratch / "mp3", args.ranks))
        (corpus := scratch / "parquet").mkdir()
        write_parquet(corpus, read_rows(args.manifest), args.hours)
        overrides = overrides_for(corpus, "parquet", 1200 * args.ranks)
        reads, padding = parquet_reads(
            load_config("librispeech/conformer_ctc", overrides), args.ranks
        )
    name = f"reads of a Parquet corpus by {args.ranks} ranks, an epoch"
    figures.append(Figure(name, reads, f"with {100 * (padding - 1):.1f}% padding", at_most=1.5))
    report(hardware(torch.device("cpu")), figures)
    return 0


if __name__ == "__main__":
    cli.run(main)
