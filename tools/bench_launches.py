"""Trace a recipe's step as a GPU would run it, and print its operations, bytes and matrix FLOPs.

No GPU and no corpus is needed. The model's own two passes get rows of their own. A step under
DDP, with a stand-in for CUDA graphs, shows what Python still launches when it is replayed,
and an epoch over LibriSpeech's lengths how many shapes a rank meets.
"""

import argparse
import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from benchmarking import Figure, read_rows, report
from graph_double import GraphDouble, PoolDouble, as_on_a_gpu
from launch_tracing import AsOnAGpu, Count, counting, is_kernel, trace_model
from numpy import ndarray
from rich.console import Console
from rich.table import Table
from torch.utils._python_dispatch import TorchDispatchMode

from asr.config import Config
from asr.criteria.base import rounded_width
from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.batching.plan import plan_epoch, rounded_rows, rounded_steps, share_out
from asr.data.features.frontend import Stage
from asr.distributed.cluster import Cluster
from asr.distributed.group import Group
from asr.evaluation.meters import Meter
from asr.models.registry import model_entry
from asr.runs.run import load_config
from asr.support import cli
from asr.support.errors import InputError
from asr.tasks.building import build_task
from asr.tasks.task import Task
from asr.text import Preprocessor
from asr.text.pieces import train_pieces
from asr.text.tokens import TokenTable
from asr.training.optim.optimizer import Optimizer
from asr.training.parameters import rules_for
from asr.training.step import Step
from asr.training.strategy import Strategy, distribute
from asr.training.timers import Timers

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TOKENS_A_SECOND = 4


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


def _task(config: Config, num_tokens: int) -> Task:
    tokens = [chr(0x4E00 + number) for number in range(num_tokens)]
    return build_task(config, Preprocessor(TokenTable(tokens), tokens))


def _batch(task: Task, num_tokens: int, rows: int, seconds: float) -> Batch:
    frontend = task.frontend
    samples = np.random.default_rng(0).random(round(seconds * frontend.sample_rate), np.float32)
    target = torch.arange(round(_TOKENS_A_SECOND * seconds)) % num_tokens
    inputs = frontend.prepare(samples), frontend.num_frames(len(samples))
    example = Example(0, "", "", target, *inputs, seconds, masks=[(0, 0, 0, 0)])
    return task.batch_of([example] * rows, Stage.AUDIO)


def replayed_launches(config: Config, num_tokens: int) -> list[str]:
    """What Python launches in a replayed step under DDP, in order. It is the same for any batch.

    The step really runs, on the CPU. A GPU would first copy each of the batch's tensors.
    """
    task, launches = _task(config, num_tokens), list[str]()
    group = Group(Cluster(rank=0), torch.distributed.HashStore())
    with as_on_a_gpu() as stack:
        stack.callback(torch.distributed.destroy_process_group)
        strategy = distribute(task, config, group, rules_for(task, config), 0, True)
        optimizer, timers = Optimizer(strategy, config.optim), Timers(group.device)
        pool: Any = PoolDouble()
        step = Step(strategy, optimizer, Meter(task, str), timers, 0, pool)
        batch = _batch(task, num_tokens, rows=2, seconds=1)
        step.warm_up(batch)
        for update in range(1, 4):
            step([batch], update, [])
        stack.enter_context(
            mock.patch.object(GraphDouble, "replay", lambda _: launches.append("graph"))
        )
        with _Launches(launches):
            optimizer.set_rate(1)
            step([batch], 4, [])
    if "graph" not in launches:
        raise InputError("This config's step cannot be replayed. Use --profile on a GPU.")
    return ["upload"] * len(batch.tensors()) + launches


class _Launches(TorchDispatchMode):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "profiler" and is_kernel(func):
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def _autocast(dtype: torch.dtype, enabled: bool = True) -> Any:
    return AsOnAGpu(dtype) if enabled else torch._C.DisableTorchFunction()


def trace_step(
    config: Config, num_tokens: int, rows: int, seconds: float, dtype: torch.dtype
) -> dict[str, Count]:
    """Each phase on one GPU, and as "all" their sum."""
    task = _task(config, num_tokens).to("meta")
    batch = _batch(task, num_tokens, rows, seconds)
    task.autocast = functools.partial(_autocast, dtype)  # type: ignore[method-assign]
    alone: Any = SimpleNamespace(device=task.device, is_connected=False, rank=0, size=1)
    strategy = Strategy(task, alone, rules_for(task, config))
    optimizer = Optimizer(strategy, config.optim)
    with counting() as total:
        phases = _Phases(total)
        losses = task(batch, phases.phase).losses
        with phases.phase("bwd"):
            losses.backward(torch.empty_like(losses))
        with phases.phase("optim"), _fused_on_any_device():
            optimizer.step()
    return phases.counts | {"all": total}


def _fused_on_any_device() -> contextlib.AbstractContextManager[Any]:
    name = "torch.optim.optimizer._get_fused_kernels_supported_devices"
    return mock.patch(name, return_value=["meta"])


def shapes_in_an_epoch(
    config: Config, seconds: ndarray, num_labels: ndarray, num_ranks: int
) -> tuple[int, float]:
    """The most shapes that a rank meets, and the padded audio over that without rounding.

    A shape is the rows, the frames and the targets' width.
    """
    optim = config.optim
    plan = plan_epoch(seconds, optim.batch_size, optim.batch_seconds, config.seed, epoch=0)
    met: list[set[tuple[int, int, int]]] = [set() for _ in range(num_ranks)]
    plain = rounded = 0
    for number in range(len(plan)):
        for shapes, (share,) in zip(met, share_out(plan[number], seconds, num_ranks)):
            if share:
                steps = int(100 * seconds[share].max()) // 8 + 1
                width = rounded_width(int(num_labels[share].max()))
                shapes.add((rounded_rows(len(share)), rounded_steps(steps), width))
                plain += len(share) * steps
                rounded += rounded_rows(len(share)) * rounded_steps(steps)
    return max(map(len, met)), rounded / plain


def lengths_of_960_hours(manifest: Path, num_pieces: int) -> tuple[ndarray, ndarray]:
    """The seconds and the number of word pieces of a manifest's utterances, repeated."""
    rows = read_rows(manifest)
    pieces = train_pieces((row["text"] for row in rows), num_pieces)
    seconds = np.array([row["duration"] for row in rows])
    count = round(960 * 3600 / seconds.mean())
    num_labels = [len(pieces.encode(row["text"])) for row in rows]
    return np.resize(seconds, count), np.resize(num_labels, count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="librispeech/conformer_ctc")
    parser.add_argument("--override", nargs="*", default=[])
    parser.add_argument("--utterances", type=int, default=80)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--precision", choices=_DTYPES, default="bf16")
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
    counts = trace_step(config, args.tokens, args.utterances, args.seconds, dtype)
    model = model_entry(config).build(config.data.num_features, args.tokens + 1)
    shape = args.utterances, config.data.num_features, round(100 * args.seconds)
    counts |= {f"model alone, {k}": v for k, v in trace_model(model, shape, dtype).items()}
    for name, count in counts.items():
        sizes = f"{count.bytes / 1e9:.1f}", f"{count.flops / 1e12:.2f}"
        table.add_row(name, f"{count.operations:,}", *sizes)
    Console(width=130, markup=False).print(table)

    launches = Counter(replayed_launches(config, args.tokens))
    detail = ", ".join(f"{count} {name}" for name, count in launches.most_common())
    figure = Figure("launches from Python", launches.total(), detail, at_most=150)
    report("A replayed step under DDP", [figure])
    if args.lengths.exists():
        lengths = lengths_of_960_hours(args.lengths, args.tokens)
        most, padding = shapes_in_an_epoch(config, *lengths, args.ranks)
        figures = [
            Figure("shapes on a rank", most, f"the most of {args.ranks}", at_most=60),
            Figure("padded audio / that without rounding", padding, "", at_most=1.1),
        ]
        report(f"An epoch of 960 hours with the lengths of {args.lengths}", figures)
    return 0


if __name__ == "__main__":
    cli.run(main)
