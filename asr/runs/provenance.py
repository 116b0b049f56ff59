"""Record the code, data and machine of each start of a run in `provenance.json`."""

import datetime
import functools
import importlib.metadata
import importlib.util
import inspect
import platform
import site
import socket
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import torch

from asr.config import Config
from asr.config.load import differences
from asr.data.corpus import identity
from asr.data.dataset import Data
from asr.data.readers.modules import load_module
from asr.distributed.device import processor_name
from asr.runs.folder import RunFolder
from asr.runs.run import plugins_of
from asr.support.errors import InputError
from asr.support.files import (
    as_json,
    bundled,
    file_checksum,
    read_json,
    stored_json,
    write_atomically,
)
from asr.support.imports import import_plugin
from asr.support.log import log
from asr.support.parallel import available_cores

FORMAT_VERSION = 1

_MAX_DIFF_CHARACTERS = 2**22
_PACKAGE = Path(__file__).parents[1]


def record(folder: RunFolder, config: Config, data: Data, command: str) -> None:
    path = folder.provenance
    # Keep only the commit of the user's project, since any file there may hold a secret.
    by_root = _git(Path.cwd(), []) | _git(_PACKAGE, [_PACKAGE, bundled("datasets")])
    start = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": command,
        "working_folder": str(Path.cwd()),
        "config": config.model_dump(),
        "git": [{"root": root, **state} for root, state in by_root.items()],
        "python": platform.python_version(),
        "packages": _packages(),
        "hardware": {
            "host": socket.gethostname(),
            "system": platform.platform(),
            "processor": processor_name(),
            "cores": available_cores(),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
            "cuda": torch.version.cuda,
        },
        **_inputs(config, data),
    }
    try:
        starts = [*read_json(path)["starts"], start] if path.exists() else [start]
    except (InputError, KeyError, TypeError):  # Damage here need not stop the run.
        log.warning(f"{path} is damaged, and is kept as {path.rename(f'{path}.damaged')}.")
        starts = [start]
    write_atomically(path, as_json({"version": FORMAT_VERSION, "starts": starts}, indent=1))


def changed_inputs(folder: RunFolder, config: Config, data: Data) -> list[str]:
    """List the splits and files that have changed since the run's last start."""
    if not (path := folder.provenance).exists():
        return []
    with stored_json(path, FORMAT_VERSION) as stored:
        now = _inputs(config, data)
        before = {key: stored["starts"][-1][key] for key in now if key in stored["starts"][-1]}
        changes = differences(before, now)
    keys = [key.split(".", 1) for key, (old, _) in changes.items() if old is not None]
    names = (f"the {name.split('.')[0]} split" if kind == "data" else name for kind, name in keys)
    return list(dict.fromkeys(names))


def _inputs(config: Config, data: Data) -> dict[str, Any]:
    def describe(split: str, training: bool) -> dict[str, Any]:
        examples = data.examples(split, training)
        audio = identity.fingerprint(data.identities(split, training))
        return {"utterances": len(examples), "fingerprint": examples.fingerprint, "audio": audio}

    scored = config.evaluation.validation_sets + config.evaluation.test_sets
    splits = {name: describe(name, False) for name in scored}
    files = filter(None, [config.data.tokens, config.data.lexicon])
    return {
        "data": {"train": describe("train", not config.debug.overfit)} | splits,
        "files": {name: file_checksum(Path(name)) for name in files if Path(name).is_file()},
        "code": _user_code(config),
    }


def _user_code(config: Config) -> dict[str, str]:
    """Return by path the source of the user's modules that the config names, or that those use."""
    callbacks = [callback.type for callback in config.callbacks]
    references = [*config.evaluation.metrics.values(), *callbacks, *plugins_of(config)]
    waiting: list[Any] = [import_plugin(reference, reference) for reference in references]
    waiting += [load_module(corpus.dataset) for corpus in (config.data, *config.data.mix)]
    installed = [_PACKAGE, bundled("datasets"), *map(Path, site.getsitepackages())]
    installed += [Path(site.getusersitepackages()), Path(sysconfig.get_path("stdlib"))]
    sources: dict[Path, str] = {}
    while waiting:
        module = inspect.getmodule(waiting.pop())
        path = Path(getattr(module, "__file__", None) or "").resolve()
        is_new = path.suffix == ".py" and path not in sources and path.is_file()
        if is_new and not any(path.is_relative_to(folder.resolve()) for folder in installed):
            sources[path] = importlib.util.decode_source(path.read_bytes())
            waiting += [v for v in vars(module).values() if callable(v) or inspect.ismodule(v)]
    return {str(path): sources[path] for path in sorted(sources)}


def _git(folder: Path, code: list[Path]) -> dict[str, dict[str, Any]]:
    """Map the repository's root to its commit and the changes to the Python files below `code`."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return done.stdout.decode(errors="replace")

    try:
        sources = [f"{path}/*.py" for path in code]
        diff = git("diff", "--no-ext-diff", "--no-color", "HEAD", "--", *sources) if code else ""
        root, commit = (git("rev-parse", name).strip() for name in ("--show-toplevel", "HEAD"))
    except (OSError, subprocess.SubprocessError):
        return {}
    kept = diff[:_MAX_DIFF_CHARACTERS]
    return {root: {"commit": commit, "diff": kept, "diff_is_whole": kept == diff}}


@functools.cache
def _packages() -> dict[str, str]:
    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    return {name: versions[name] for name in sorted(filter(None, versions))}
