"""`provenance.json`: what each start of a run was made of."""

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
    # Of the user's project only the commit is kept, since any file there may hold a secret.
    found = [_git(Path.cwd(), []), _git(_PACKAGE, [_PACKAGE, bundled("datasets")])]
    start = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": command,
        "working_folder": str(Path.cwd()),
        "config": config.model_dump(),
        "git": list(
            {repository["root"]: repository for repository in found if repository}.values()
        ),
        "python": platform.python_version(),
        "packages": _packages(),
        "hardware": _hardware(),
        **_inputs(config, data),
    }
    starts = [*_earlier_starts(path), start]
    write_atomically(path, as_json({"version": FORMAT_VERSION, "starts": starts}, indent=1))


def changed_inputs(folder: RunFolder, config: Config, data: Data) -> list[str]:
    """The splits and files that are not as they were at the run's last start."""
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
        "code": {
            str(path): importlib.util.decode_source(path.read_bytes()) for path in _own_code(config)
        },
    }


def _own_code(config: Config) -> list[Path]:
    """The user's modules that the config names, and those whose functions or classes they use."""
    references = [*config.evaluation.metrics.values(), *(each.type for each in config.callbacks)]
    references += plugins_of(config)
    waiting: list[Any] = [import_plugin(reference, reference) for reference in references]
    waiting += [load_module(corpus.dataset) for corpus in (config.data, *config.data.mix)]
    installed = [_PACKAGE, bundled("datasets"), *map(Path, site.getsitepackages())]
    installed += [Path(site.getusersitepackages()), Path(sysconfig.get_path("stdlib"))]
    found: dict[Path, None] = {}
    while waiting:
        module = inspect.getmodule(waiting.pop())
        path = Path(getattr(module, "__file__", None) or "").resolve()
        is_own = path.suffix == ".py" and not any(
            path.is_relative_to(p.resolve()) for p in installed
        )
        if is_own and path not in found and path.is_file():
            found[path] = None
            waiting += [v for v in vars(module).values() if callable(v) or inspect.ismodule(v)]
    return sorted(found)


def _earlier_starts(path: Path) -> list[Any]:
    try:
        return list(read_json(path)["starts"]) if path.exists() else []
    except (InputError, KeyError, TypeError):  # No reason to refuse to go on with a run.
        log.warning(f"{path} is damaged, and is kept as {path.rename(f'{path}.damaged')}.")
        return []


def _git(folder: Path, code: list[Path]) -> dict[str, Any] | None:
    """The folder's commit, with the uncommitted changes to the Python files below `code`."""

    def ask(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return done.stdout.decode(errors="replace")

    try:
        sources = [f"{path}/*.py" for path in code]
        diff = ask("diff", "--no-ext-diff", "--no-color", "HEAD", "--", *sources) if code else ""
        return {
            "root": ask("rev-parse", "--show-toplevel").strip(),
            "commit": ask("rev-parse", "HEAD").strip(),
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
