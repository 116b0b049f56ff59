"""`asr.fit`."""

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from asr.calls.caller import as_a_guest, cluster_of
from asr.config import Config
from asr.config.load import Overrides, as_overrides
from asr.distributed.cluster import launch_name
from asr.distributed.group import Group
from asr.distributed.launcher import call
from asr.distributed.signals import StopRequest
from asr.runs.results.scores import RunScores
from asr.support.errors import InputError
from asr.support.log import log
from asr.system.config import load_config, parse_config
from asr.training.callbacks import Callback
from asr.training.job import TrainingJob, TrainingOptions

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class FitResult:
    folder: Path
    scores: dict[str, Any]  # Of the best weights, on the first validation set.
    test_scores: dict[str, dict[str, Any]]  # On each of `evaluation.test_sets`.
    records: list[dict[str, Any]] = field(repr=False)  # The lines of metrics.jsonl.


def fit(
    config: PathLike | Mapping[str, Any],
    checkpoint_path: PathLike | None = None,
    overrides: Overrides = (),
    world_size: int | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    restore: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    init_from: PathLike | None = None,
    disable_cuda: bool = False,
    timeout: float = 600,
) -> FitResult:
    """Train as `asr.train` does with the flags of these names."""
    modes = {"restore": restore, "resume": resume, "overwrite": overwrite}
    if len(chosen := [mode for mode, is_chosen in modes.items() if is_chosen]) > 1:
        raise InputError(f"{' and '.join(chosen)} rule each other out. Choose one.")
    given: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if wrong := [callback for callback in given if not isinstance(callback, Callback)]:
        raise InputError(
            f"callbacks has {wrong[0]!r}. Give instances of asr.Callback's subclasses."
        )
    with as_a_guest(), tempfile.TemporaryDirectory(prefix="asr-fit-") as scratch:
        settings, folder = _open(config, checkpoint_path, as_overrides(overrides))
        cluster = cluster_of(world_size, disable_cuda, timeout)
        options = TrainingOptions(
            mode=chosen[0] if chosen else "new",
            launch=launch_name(),
            is_restart=cluster.restarts > 0,
            init_from=Path(init_from) if init_from else None,
            config_path=Path(config) if isinstance(config, str | os.PathLike) else None,
            use_cuda=cluster.use_cuda,
            command=f"asr.fit in {sys.argv[0] or 'Python'}",
            continue_command="the same call of asr.fit, with restore=True",
        )
        job = _CalledJob(settings, folder, options, given)
        if cluster.size > 1 and cluster.rank is None:
            job.pack_callbacks(Path(scratch) / "states")
        try:
            call(job, cluster)
        finally:
            job.take_back_states()
    scores = RunScores(folder)
    best = scores.validation()
    return FitResult(folder, best["validation"] if best else {}, scores.tests(), scores.records)


def _open(
    config: PathLike | Mapping[str, Any], checkpoint_path: PathLike | None, overrides: list[str]
) -> tuple[Config, Path]:
    if isinstance(config, str | os.PathLike):
        folder = Path(checkpoint_path or Path("runs") / Path(config).stem)
        return load_config(Path(config), overrides), folder.absolute()
    if not checkpoint_path:
        raise InputError("A config that is no file gives its run no name. Give checkpoint_path.")
    raw = dict(config) if isinstance(config, Mapping) else config
    return parse_config(raw, overrides), Path(checkpoint_path).absolute()


class _CalledJob(TrainingJob):
    """A rank in the caller's process has the caller's callbacks, and one that we start has copies.

    cloudpickle makes those, since no other process can import a class from a notebook.
    """

    def __init__(
        self, config: Config, folder: Path, options: TrainingOptions, callbacks: list[Callback]
    ) -> None:
        super().__init__(config, folder, options)
        self._given, self._packed = callbacks, b""
        self._states: Path | None = None  # Where rank 0 leaves the attributes of its copies.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_given"}

    def pack_callbacks(self, states: Path) -> None:
        try:
            self._packed, self._states = cloudpickle.dumps(self._given), states
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"The callbacks cannot be copied to the ranks: {error}. Open files and "
                "connections in on_start, and not before."
            ) from None

    def own_callbacks(self) -> list[Callback]:
        return super().own_callbacks() + self._given

    def run(self, group: Group, stop: StopRequest) -> None:
        if self._packed:
            self._given = pickle.loads(self._packed)
        try:
            super().run(group, stop)
        finally:
            if self._states and group.rank == 0:
                self._states.write_bytes(pickle.dumps(list(map(_attributes_of, self._given))))

    def take_back_states(self) -> None:
        if self._states and self._states.exists():
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # Rank 0 was killed.
                for callback, state in zip(self._given, pickle.loads(self._states.read_bytes())):
                    vars(callback).update({name: pickle.loads(v) for name, v in state.items()})


def _attributes_of(callback: Callback) -> dict[str, bytes]:
    attributes = {}
    for name, value in vars(callback).items():
        try:
            attributes[name] = cloudpickle.dumps(value)
        except Exception as error:  # A finished run must not fail for this.
            log.warning(f"{type(callback).__name__}.{name} stays behind on rank 0: {error}.")
    return attributes
