"""`provenance.json`: what each start of a run was made of."""

import datetime
import functools
import importlib.metadata
import platform
import socket
import subprocess
from pathlib import Path
from typing import Any

import torch

from asr.config import Config
from asr.data.dataset import Data
from asr.data.epochs import training_examples
from asr.distributed.device import processor_name
from asr.support.errors import InputError
from asr.support.files import as_json, read_json, write_atomically
from asr.support.log import log
from asr.support.parallel import available_cores

FORMAT_VERSION = 1

_MAX_DIFF_CHARACTERS = 2**22


def record(folder: Path, config: Config, data: Data, command: str) -> None:
    path, evaluation = folder / "provenance.json", config.evaluation
    splits = {"train": training_examples(data, config)}
    splits |= {n: data.examples(n) for n in evaluation.validation_sets + evaluation.test_sets}
    # The user's project and this package may be one repository, two, or none.
    repositories = {r["root"]: r for r in map(_git, [Path.cwd(), Path(__file__).parent]) if r}
    start = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": command,
        "working_folder": str(Path.cwd()),
        "config": config.model_dump(),
        "git": list(repositories.values()),
        "python": platform.python_version(),
        "packages": _packages(),
        "hardware": _hardware(),
        "data": {
            name: {"utterances": len(examples), "fingerprint": examples.fingerprint}
            for name, examples in splits.items()
        },
    }
    starts = [*_earlier_starts(path), start]
    write_atomically(path, as_json({"version": FORMAT_VERSION, "starts": starts}, indent=1))


def _earlier_starts(path: Path) -> list[Any]:
    try:
        return list(read_json(path)["starts"]) if path.exists() else []
    except (InputError, KeyError, TypeError):  # No reason to refuse to go on with a run.
        log.warning(f"{path} is damaged, and is kept as {path.rename(f'{path}.damaged')}.")
        return []


def _git(folder: Path) -> dict[str, Any] | None:
    def ask(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return done.stdout.decode(errors="replace")

    try:
        diff = ask("diff", "--no-ext-diff", "--no-color", "HEAD")
        return {
            "root": ask("rev-parse", "--show-toplevel").strip(),
            "commit": ask("rev-parse", "HEAD").strip(),
            "status": ask("status", "--porcelain").splitlines()[:1000],
            "diff": diff[:_MAX_DIFF_CHARACTERS],
            "diff_is_whole": len(diff) <= _MAX_DIFF_CHARACTERS,
        }
    except (OSError, subprocess.SubprocessError):
        return None


@functools.cache
def _packages() -> dict[str, str]:
    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    return {name: versions[name] for name in sorted(filter(None, versions))}


def _hardware() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "system": platform.platform(),
        "processor": processor_name(),
        "cores": available_cores(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "cuda": torch.version.cuda,
    }
