"""What the benchmarks share: timing beside a baseline, and the table that reports it."""

import json
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from asr.distributed.device import processor_name

Row = dict[str, Any]  # A line of a manifest.


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    detail: str
    at_most: float | None = None
    at_least: float | None = None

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
        table.add_row(figure.name, f"{figure.value:.3g}", figure.verdict, figure.detail)
    Console(width=130, markup=False).print(table)
    record(figures, output)


def record(figures: list[Figure], output: Path | None) -> None:
    if output:
        with output.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(asdict(figure)) + "\n" for figure in figures)
