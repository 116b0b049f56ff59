"""`asr.fit` trains from Python."""

import contextlib
import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from asr.config.load import Overrides, as_overrides
from asr.distributed.group import Group
from asr.distributed.launcher import cluster_for_call, launch, restoring_process_state
from asr.runs.run import Run, load_config
from asr.runs.scores import RunScores
from asr.support import cli, defaults
from asr.support.errors import InputError
from asr.support.log import log
from asr.tasks.building import parse_config
from asr.training.callbacks import Callback
from asr.training.job import train
from asr.training.start import TrainingOptions

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class FitResult:
    folder: Path
    scores: dict[str, Any]  # The best weights' scores on the first validation set.
    test_scores: dict[str, dict[str, Any]]  # Their scores on each of `evaluation.test_sets`.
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
    timeout: float = defaults.TIMEOUT_SECONDS,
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
    with restoring_process_state():
        run = _new_run(config, checkpoint_path, as_overrides(overrides))
        cluster = cluster_for_call(world_size, disable_cuda, timeout, trains=True)
        options = TrainingOptions(
            mode=chosen[0] if chosen else "new",
            init_from=Path(init_from) if init_from else None,
            config=None if isinstance(config, Mapping) else Path(config),
            command=f"asr.fit in {sys.argv[0] or 'Python'}",
            continue_command="the same call of asr.fit, with restore=True",
        )
        if cluster.size > 1 and cluster.rank is None:
            with _copying_attributes_back(given) as path:
                launch(functools.partial(_train_copies, path, run, options, given), cluster)
        else:
            launch(functools.partial(train, run, options, given), cluster)
    scores = RunScores(run.folder)
    best = scores.validation() or {"validation": {}}
    return FitResult(run.folder.path, best["validation"], scores.tests(), scores.records)


def _new_run(
    config: PathLike | Mapping[str, Any], checkpoint_path: PathLike | None, overrides: list[str]
) -> Run:
    if isinstance(config, str | os.PathLike):
        folder = cli.run_folder(checkpoint_path, config)
        return Run(folder.absolute(), load_config(Path(config), overrides))
    if not checkpoint_path:
        raise InputError("A config that is no file gives its run no name. Give checkpoint_path.")
    raw = dict(config) if isinstance(config, Mapping) else config
    return Run(Path(checkpoint_path).absolute(), parse_config(raw, overrides))


@contextlib.contextmanager
def _copying_attributes_back(callbacks: list[Callback]) -> Iterator[Path]:
    """Yield a file for rank 0's callback attributes, and then copy them into these callbacks."""
    try:
        cloudpickle.dumps(callbacks)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The callbacks cannot be copied to the ranks: {error}. Open files and connections in "
            "on_start, and not before."
        ) from None
    with tempfile.NamedTemporaryFile(prefix="asr-fit-") as file:
        try:
            yield Path(file.name)
        finally:
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # Rank 0 was killed.
                for callback, state in zip(callbacks, pickle.load(file)):
                    vars(callback).update({name: pickle.loads(v) for name, v in state.items()})


def _train_copies(
    path: Path, run: Run, options: TrainingOptions, callbacks: list[Callback], group: Group
) -> None:
    try:
        train(run, options, callbacks, group)
    finally:
        if group.rank == 0:
            path.write_bytes(pickle.dumps(list(map(_pickled_attributes, callbacks))))


def _pickled_attributes(callback: Callback) -> dict[str, bytes]:
    attributes = {}
    for name, value in vars(callback).items():
        try:
            attributes[name] = cloudpickle.dumps(value)
        except Exception as error:  # A finished run must not fail for this.
            log.warning(f"{type(callback).__name__}.{name} stays behind on rank 0: {error}.")
    return attributes
