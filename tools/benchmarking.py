"""What the benchmarks share: timing beside a baseline, and the table that reports it."""

import inspect
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from asr.distributed.device import processor_name
from asr.reporting.timing import RankTime
from asr.runs.folder import RunFolder
from asr.runs.scores import read_records
from asr.training.timers import Timers

Row = dict[str, Any]  # A line of a manifest.

_HOLD_CYCLES = 80_000_000  # About 40 ms.


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    detail: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def shown(self) -> str:
        return f"{self.value:,.0f}" if self.value >= 1000 else f"{self.value:.3g}"

    @property
    def verdict(self) -> str:
        if self.at_most is not None:
            return f"{'met' if self.value <= self.at_most else 'MISSED'} (<= {self.at_most:g})"
        if self.at_least is not None:
            return f"{'met' if self.value >= self.at_least else 'MISSED'} (>= {self.at_least:g})"
        return ""


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """Time the contenders in turns, so that a busy spell of the machine slows them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        for name, function in contenders.items():
            started = time.perf_counter()
            function()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[2:]) for name, seconds in samples.items()}


def hold_device(timers: Timers) -> None:
    """From now on a GPU spins before each pass, outside all phases, while the host launches it.

    The phases then time the device's own work, without any wait for the host.
    """
    start = timers._start

    def held(name: str) -> None:
        if name in ("features", "bwd"):
            torch.cuda._sleep(_HOLD_CYCLES)
        start(name)

    timers._start = held  # type: ignore[method-assign]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function in a process whose peak memory owes nothing to this one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def run_python(words: list[str], threads: int) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def stock_epochs(flags: list[str], threads: int) -> list[RankTime]:
    """The timings of each epoch of the loop in baseline_loop.py."""
    output = run_python([str(Path(__file__).with_name("baseline_loop.py")), *flags], threads)
    return [json.loads(line) for line in output.splitlines()]


def our_epochs(flags: list[str], folder: Path, ranks: int, threads: int) -> list[dict[str, Any]]:
    """The record of each epoch of `asr.train`."""
    where = ["--checkpoint_path", str(folder), "--world_size", str(ranks), "--overwrite"]
    run_python(["-m", "asr.train", *where, *flags], threads)
    return [record for record in read_records(RunFolder(folder)) if record["event"] == "epoch"]


def callback_flag(kind: type, **options: Any) -> str:
    """The override that gives a run this callback."""
    callback = {"type": f"{inspect.getfile(kind)}:{kind.__name__}", "options": options}
    return f"callbacks={json.dumps([callback])}"


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def report(title: str, figures: list[Figure], output: Path | None = None) -> None:
    """Print the figures, and add them to `output` as JSON lines."""
    table = Table("figure", "value", "target", "measured", title=title)
    for figure in figures:
        table.add_row(figure.name, figure.shown, figure.verdict, figure.detail)
    Console(width=130, markup=False).print(table)
    record(figures, output)


def record(figures: list[Figure], output: Path | None) -> None:
    if output:
        with output.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(asdict(figure)) + "\n" for figure in figures)
