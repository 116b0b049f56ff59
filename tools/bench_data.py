"""Time the index on large manifests, and the loader beside Lhotse's (extra: bench). Linux only."""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from benchmarking import Figure, hardware, in_new_process, median_seconds, report

from asr.config import Config
from asr.data.dataset import Data
from asr.data.epochs import plan_updates
from asr.runs.run import load_config
from asr.support.imports import import_extra
from asr.support.log import log_to_console

_FILES = 200
_BATCH_SECONDS = 200


def write_audio(folder: Path) -> list[float]:
    """Noise in 16 kHz FLAC, of LibriSpeech's lengths."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(3 * 16_000, 16 * 16_000, _FILES)
    for number, length in enumerate(lengths):
        soundfile.write(folder / f"{number}.flac", rng.normal(0, 0.02, length), 16_000)
    return (lengths / 16_000).tolist()


def write_manifest(folder: Path, seconds: list[float], lines: int, linked: bool = False) -> Config:
    """The lines have ids and texts of their own, and share the audio files.

    If `linked`, each line has a path of its own, which is a hard link to one of those files.
    """
    text = "the quick brown fox jumps over the lazy dog and then it runs far into the forest"
    name = f"{'linked' if linked else 'train'}{lines}"
    with (folder / f"{name}.json").open("w", encoding="utf-8") as file:
        for i in range(lines):
            path = shared = f"{i % _FILES}.flac"
            if linked:
                path = f"links/{i // 1000}/{i}.flac"
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).hardlink_to(folder / shared)
            row = {"id": f"u{i}", "audio": path, "duration": seconds[i % _FILES]}
            print(json.dumps(row | {"text": f"{text} {i}"}), file=file)
    soundfile.write(folder / "held.flac", np.random.default_rng(1).normal(0, 0.02, 16_000), 16_000)
    (folder / "validation.json").write_text('{"audio": "held.flac", "text": "a"}', encoding="utf-8")
    data = {
        "dataset": "manifest",
        "data_path": str(folder),
        "num_features": 80,
        "cache_dir": str(folder / "cache"),
        "splits": {"train": name},
    }
    batches = ["optim.batch_size=null", f"optim.batch_seconds={_BATCH_SECONDS}"]
    return load_config("digits", [f"data={json.dumps(data)}", *batches])


def private_mb() -> float:
    rows = dict(
        line.split(":")
        for line in Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
    )
    return int(rows["RssAnon"].split()[0]) / 1024


def open_split(config: Config) -> tuple[float, float, float]:
    """Seconds to open the split; private MB once it is planned and read all over; peak MB."""
    log_to_console()  # As in a command, which then looks for recordings that no split has.
    data = Data(config.data, 0)
    before, started = private_mb(), time.perf_counter()
    data.examples("train", training=True)
    seconds = time.perf_counter() - started
    updates = plan_updates(data, config, 0)
    corpus = data.utterance_splits("The benchmark").usable("train")
    assert all(corpus[position].text for position in updates.plan.order[::10])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return seconds, private_mb() - before, peak


def index_figures(folder: Path, seconds: list[float], lines: int, factor: int) -> list[Figure]:
    def measure(count: int) -> dict[str, float]:
        config = write_manifest(folder, seconds, count)
        build, _, peak = in_new_process(open_split, config)
        reopen, private, _ = in_new_process(open_split, config)
        return {
            "s to index": build,
            "s to reopen": reopen,
            "private MB of a further process": private,
            "peak MB while indexing": peak,
        }

    small, limits = measure(lines), [30, 2, 100, None]
    figures = [
        Figure(f"{lines:,} lines: {k}", v, "", most) for (k, v), most in zip(small.items(), limits)
    ]
    for name, value in measure(lines * factor).items() if factor > 1 else ():
        detail = f"{value:.3g} / {small[name]:.3g}"
        figures.append(
            Figure(f"{factor} times the lines: {name}", value / small[name], detail, 1.2 * factor)
        )
    config = write_manifest(folder, seconds, lines, linked=True)
    for task, most in [("index", 60), ("reopen", None)]:
        took = in_new_process(open_split, config)[0]
        figures.append(Figure(f"{lines:,} lines with a file each: s to {task}", took, "", most))
    return figures


def loader_figure(folder: Path, seconds: list[float]) -> Figure:
    """Each turns the same files into padded batches of 80 log-mel bins, in this one thread."""
    lhotse = import_extra("lhotse", "bench", "The loader benchmark")
    config = write_manifest(folder, seconds, _FILES)
    data, cpu = Data(config.data, 0), torch.device("cpu")
    recordings = [lhotse.Recording.from_file(folder / f"{n}.flac") for n in range(_FILES)]
    cuts = lhotse.CutSet.from_cuts(recording.to_cut() for recording in recordings)
    for cut in cuts:
        cut.supervisions = [
            lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="a")
        ]
    extractor = lhotse.dataset.OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=80)))
    dataset = lhotse.dataset.K2SpeechRecognitionDataset(input_strategy=extractor)
    sampler = lhotse.dataset.DynamicBucketingSampler(
        cuts, max_duration=_BATCH_SECONDS, num_buckets=10
    )

    def ours() -> None:
        plan = plan_updates(data, config, 0)
        updates = (plan[number] for number in range(len(plan)))
        assert (
            sum(len(batch.augment(batch.features(data.frontend, cpu))) for (batch,) in updates)
            == _FILES
        )

    def theirs() -> None:
        assert sum(len(dataset[batch]["inputs"]) for batch in sampler) == _FILES

    times = median_seconds({"ours": ours, "Lhotse": theirs}, cpu, rounds=5)
    speeds = {name: sum(seconds) / elapsed for name, elapsed in times.items()}
    detail = f"{speeds['ours']:,.0f} / {speeds['Lhotse']:,.0f} s of audio a second"
    return Figure("loader speed / Lhotse's", speeds["ours"] / speeds["Lhotse"], detail, at_least=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--factor", type=int, default=10, help="also index this many times as much")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seconds = write_audio(folder)
        figures = [loader_figure(folder, seconds)]
        figures += index_figures(folder, seconds, args.lines, args.factor)
    report(hardware(torch.device("cpu")), figures)


if __name__ == "__main__":
    main()
