"""Trace a recipe's step as a GPU would run it, and print its operations, bytes and matrix FLOPs.

No GPU and no corpus is needed. The model's passes stand beside those of an earlier commit, and an
epoch over LibriSpeech's lengths shows how many shapes a rank meets.
"""

import argparse
import contextlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from benchmarking import Figure, report
from launch_tracing import AsOnAGpu, Count, counting, trace_model
from numpy import ndarray
from rich.console import Console
from rich.table import Table

from asr.config import Config
from asr.data.batching.examples import Example
from asr.data.batching.plan import plan_epoch, share_out
from asr.data.batching.shapes import rounded_rows, rounded_steps
from asr.data.features.frontend import Stage
from asr.models.registry import model_entry
from asr.support import cli
from asr.support.errors import InputError
from asr.system.config import load_config
from asr.system.system import System
from asr.text import Preprocessor
from asr.text.tokens import TokenTable
from asr.training.optim.optimizer import Optimizer
from asr.training.parameters import rules_for
from asr.training.strategy import Strategy

TOOLS = Path(__file__).resolve().parent
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TOKENS_A_SECOND = 4

# It runs in a copy of the earlier commit, and uses only what that had too.
_EARLIER = """
import json, sys, torch
from launch_tracing import trace_model
from asr import models
kind, keys, classes, shape, dtype = json.loads(sys.argv[1])
counts = trace_model(getattr(models, kind)(shape[1], classes, **keys), shape, getattr(torch, dtype))
print(json.dumps({name: [c.operations, c.bytes, c.flops] for name, c in counts.items()}))
"""


class _Phases:
    """Notes what each phase adds to a count, in place of its time."""

    def __init__(self, total: Count) -> None:
        self.total = total
        self.counts: dict[str, Count] = {}

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        before = replace(self.total)
        yield
        self.counts[name] = Count(
            self.total.operations - before.operations,
            self.total.bytes - before.bytes,
            self.total.flops - before.flops,
        )


def trace_step(
    config: Config, num_tokens: int, rows: int, seconds: float, dtype: torch.dtype
) -> dict[str, Count]:
    """Each phase on one GPU, and as "all" their sum."""
    tokens = [chr(0x4E00 + number) for number in range(num_tokens)]
    system = System(config, Preprocessor(TokenTable(tokens), tokens)).to("meta")
    frontend = system.frontend
    samples = np.zeros(round(seconds * frontend.sample_rate), np.float32)
    target = torch.arange(round(_TOKENS_A_SECOND * seconds)) % num_tokens
    inputs = frontend.prepare(samples), frontend.num_frames(len(samples))
    example = Example(0, "", "", target, *inputs, seconds, masks=[(0, 0, 0, 0)])
    batch = system.batch_of([example] * rows, Stage.AUDIO)
    system.autocast = lambda: AsOnAGpu(dtype)  # type: ignore[method-assign]
    alone: Any = SimpleNamespace(device=system.device, is_connected=False)
    strategy = Strategy(system, alone, rules_for(system, config))
    optimizer = Optimizer(strategy, config.optim)
    with counting() as total:
        phases = _Phases(total)
        losses = system(batch, phases.phase).losses
        with phases.phase("bwd"):
            losses.backward(torch.empty_like(losses))
        with phases.phase("optim"), _fused_on_any_device():
            optimizer.step(rows, update=1)
    return phases.counts | {"all": total}


def _fused_on_any_device() -> contextlib.AbstractContextManager[Any]:
    name = "torch.optim.optimizer._get_fused_kernels_supported_devices"
    return mock.patch(name, return_value=["meta"])


def beside_commit(
    commit: str, config: Config, classes: int, shape: tuple[int, int, int], dtype: torch.dtype
) -> list[Figure]:
    model = model_entry(config).build(config.data.num_features, classes)
    # The earlier commit may lack a key, which matters only if it is not at its default.
    parameters = inspect.signature(type(model)).parameters
    keys = {key: value for key, value in config.model.items() if value != parameters[key].default}
    request = [type(model).__name__, keys, classes, shape, str(dtype).partition(".")[2]]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", commit, "asr"], cwd=TOOLS.parent, capture_output=True
        )
        if archive.returncode:
            raise InputError(f"--against: this clone has no commit {commit}. Name one that it has.")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        environment = os.environ | {"PYTHONPATH": f"{folder}:{TOOLS}"}
        command = [sys.executable, "-c", _EARLIER, json.dumps(request)]
        earlier = json.loads(subprocess.check_output(command, cwd=folder, env=environment))
    figures = []
    for name, count in trace_model(model, shape, dtype).items():
        operations, moved, _ = earlier[name]
        detail = f"{count.operations:,} / {operations:,}"
        figures.append(Figure(f"{name} operations", count.operations / operations, detail))
        detail = f"{count.bytes / 1e9:.1f} GB / {moved / 1e9:.1f} GB"
        figures.append(Figure(f"{name} bytes", count.bytes / moved, detail))
    return figures


def shapes_in_an_epoch(config: Config, seconds: ndarray, num_ranks: int) -> tuple[int, float]:
    """The most shapes that a rank meets, and the padded audio over that without rounding."""
    optim = config.optim
    plan = plan_epoch(seconds, optim.batch_size, optim.batch_seconds, config.seed, epoch=0)
    met: list[set[tuple[int, int]]] = [set() for _ in range(num_ranks)]
    plain = rounded = 0
    for number in range(len(plan)):
        for shapes, (share,) in zip(met, share_out(plan[number], seconds, num_ranks)):
            if share:
                steps = int(100 * seconds[share].max()) // 8 + 1
                shapes.add((rounded_rows(len(share)), rounded_steps(steps)))
                plain += len(share) * steps
                rounded += rounded_rows(len(share)) * rounded_steps(steps)
    return max(map(len, met)), rounded / plain


def lengths_of_960_hours(manifest: Path) -> ndarray:
    seconds = np.array(
        [json.loads(line)["duration"] for line in manifest.read_text(encoding="utf-8").splitlines()]
    )
    return np.resize(seconds, round(960 * 3600 / seconds.mean()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="librispeech/tds_ctc")
    parser.add_argument("--override", nargs="*", default=[])
    parser.add_argument("--utterances", type=int, default=80)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--precision", choices=_DTYPES, default="bf16")
    parser.add_argument("--against", metavar="COMMIT", help="trace this commit's model too")
    parser.add_argument("--lengths", type=Path, default=Path("../shared/librispeech/train.json"))
    parser.add_argument("--ranks", type=int, default=8)
    args = parser.parse_args()
    config, dtype = load_config(args.config, args.override), _DTYPES[args.precision]
    if config.model_type not in ("tds", "tds2d", "conformer"):
        raise InputError(
            f"Only a GPU shows what it runs for a {config.model_type} model. Use --profile."
        )

    title = f"{args.config}: {args.utterances} utterances of {args.seconds:g} s in {args.precision}"
    table = Table("phase", "device operations", "GB moved", "matrix TFLOPs", title=title)
    for name, count in trace_step(
        config, args.tokens, args.utterances, args.seconds, dtype
    ).items():
        sizes = f"{count.bytes / 1e9:.1f}", f"{count.flops / 1e12:.2f}"
        table.add_row(name, f"{count.operations:,}", *sizes)
    Console(width=130, markup=False).print(table)

    if args.against:
        shape = args.utterances, config.data.num_features, round(100 * args.seconds)
        figures = beside_commit(args.against, config, args.tokens + 1, shape, dtype)
        report(f"The model's passes over those at {args.against}", figures)
    if args.lengths.exists():
        most, padding = shapes_in_an_epoch(config, lengths_of_960_hours(args.lengths), args.ranks)
        figures = [
            Figure("shapes on a rank", most, f"the most of {args.ranks}", at_most=100),
            Figure("padded audio / that without rounding", padding, "", at_most=1.1),
        ]
        report(f"An epoch of 960 hours with the lengths of {args.lengths}", figures)
    return 0


if __name__ == "__main__":
    cli.run(main)
