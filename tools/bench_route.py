"""Time the route from audio to words: around a model that costs nothing, and beside transformers.

`label` times the whole of `asr.label`, with its start, on a manifest's speech as 16 kHz FLAC.
`pipeline` transcribes a manifest with a published CTC model, in turns with transformers' pipeline.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from benchmarking import Figure, Row, hardware, read_rows, report, run_python
from torch import Tensor, nn

from asr import Recognizer
from asr.data import Audio, audio
from asr.distributed.device import compute_dtype
from asr.models import Model
from asr.runs.derived import convert
from asr.support.parallel import available_cores
from asr.text.counts import ErrorCounts

_RATE = 16_000
_BATCH_SIZES = (1, 2, 4, 8, 16)
_TRIED_UTTERANCES, _TURN_UTTERANCES = 32, 54


class CostsNothing(Model):
    """It ignores its features, and writes two and a half words of five letters a second."""

    pattern: Tensor

    def __init__(self, num_features: int, num_classes: int) -> None:
        super().__init__()
        blank, separator = num_classes - 1, num_classes - 2  # The alphabet's last character.
        classes = torch.tensor([1, blank, 2, 3, blank, 4, 5, separator, blank, blank])
        self.register_buffer("pattern", 9.0 * nn.functional.one_hot(classes, num_classes))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert lengths is not None
        frames = torch.arange((features.shape[2] + 3) // 4, device=features.device)
        emissions = self.pattern[frames % len(self.pattern)] + self.bias
        return emissions.expand(len(features), -1, -1), self.output_lengths(lengths)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return (lengths + 3) // 4


def seconds_of(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def label(manifest: Path, scratch: Path, hours: float) -> list[Figure]:
    run, threads = scratch / "run", available_cores()
    data = {"dataset": "auto", "data_path": str(manifest), "num_samples": 50}
    config = {"data": data, "model_type": f"{__file__}:CostsNothing", "model": {}}
    optim = {"batch_size": 2, "max_steps": 1, "learning_rate": 0}
    (scratch / "config.json").write_text(json.dumps(config | {"optim": optim}), encoding="utf-8")
    where = ["--checkpoint_path", str(run), "--disable_cuda"]
    run_python(["-m", "asr.train", "--config", str(scratch / "config.json"), *where], threads)

    paths = (str(manifest.parent / row["audio"]) for row in read_rows(manifest))
    clips = [audio.load(Audio(path), _RATE) for path in paths]
    seconds = sum(map(len, clips)) / _RATE
    copies, figures = math.ceil(hours * 3600 / seconds), []
    for name, recordings in [("utterances", clips), ("long recordings", [np.concatenate(clips)])]:
        (folder := scratch / name).mkdir()
        for number, samples in enumerate(recordings):
            soundfile.write(first := folder / f"{number}.flac", samples, _RATE)
            for copy in range(1, copies):
                os.link(first, folder / f"{number}-{copy}.flac")
        command = ["-m", "asr.label", *where, str(folder), "--output", f"{folder}.json"]
        ours = seconds_of(lambda: print(run_python([*command, "--trust_code"], threads)))  # noqa: B023
        reading = sum(
            seconds_of(lambda: soundfile.read(path, dtype="float32"))  # noqa: B023
            for path in folder.iterdir()
        )
        detail = f"{ours:.1f} s for {copies * seconds / 3600:.1f} hours"
        speed = copies * seconds / ours
        figures += [
            Figure(f"times real time, on {name}", speed, detail, at_least=1500),
            Figure("time over that of decoding alone", ours / reading, f"{reading:.1f} s"),
        ]
    return figures


def beside_pipeline(manifest: Path, scratch: Path, name: str, precision: str) -> list[Figure]:
    import transformers

    convert(name, scratch / "run", [], overwrite=False)
    recognizer = Recognizer.load(scratch / "run", precision=precision)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = compute_dtype(precision, device)
    library: Any = transformers
    pipeline = library.pipeline("automatic-speech-recognition", name, device=device, dtype=dtype)
    rows = [row | {"audio": str(manifest.parent / row["audio"])} for row in read_rows(manifest)]

    def theirs(rows: list[Row], batch_size: int) -> list[str]:
        """Sorted by length, which pads least."""
        order = sorted(range(len(rows)), key=lambda number: rows[number]["duration"])
        samples = (audio.load(Audio(rows[number]["audio"]), _RATE) for number in order)
        texts = dict(zip(order, pipeline(samples, batch_size=batch_size)))
        return [texts[number]["text"] for number in range(len(rows))]

    sample = rows[:: max(len(rows) // _TRIED_UTTERANCES, 1)]
    theirs(sample[:2], 1), recognizer.transcribe(sample[0]["audio"])
    trials = {size: seconds_of(lambda: theirs(sample, size)) for size in _BATCH_SIZES}  # noqa: B023
    best = min(trials, key=trials.__getitem__)
    print("The pipeline's seconds by batch size:", {k: round(v, 1) for k, v in trials.items()})

    ways: dict[str, Callable[[list[Row]], list[str]]] = {
        "ours": lambda rows: list(map(str, recognizer.transcribe_many(r["audio"] for r in rows))),
        "theirs": lambda rows: theirs(rows, best),
    }
    seconds, counts = dict.fromkeys(ways, 0.0), {way: ErrorCounts() for way in ways}
    for start in range(0, len(rows), _TURN_UTTERANCES):  # A busy spell then slows both alike.
        for way, transcribe in ways.items():
            started, turn = time.perf_counter(), rows[start : start + _TURN_UTTERANCES]
            for row, text in zip(turn, transcribe(turn)):
                counts[way].add_transcript(row["text"], text)
            seconds[way] += time.perf_counter() - started
    detail = f"{seconds['ours']:.0f} s / {seconds['theirs']:.0f} s at batch size {best}, in {dtype}"
    rates = [count.summary()["wer"] for count in counts.values()]
    return [
        Figure("time over the pipeline's", seconds["ours"] / seconds["theirs"], detail, 1),
        Figure("WER", rates[0], f"the pipeline's is {rates[1]:.2f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["label", "pipeline"])
    parser.add_argument("--manifest", type=Path, required=True)
    parser.add_argument("--hours", type=float, default=20, help="of audio to label")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        places = args.manifest.resolve(), Path(scratch)
        if args.what == "label":
            figures = label(*places, args.hours)
        else:
            figures = beside_pipeline(*places, args.model, args.precision)
    on_gpu = args.what == "pipeline" and torch.cuda.is_available()
    report(hardware(torch.device("cuda" if on_gpu else "cpu")), figures)


if __name__ == "__main__":
    main()
