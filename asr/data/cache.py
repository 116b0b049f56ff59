"""Build each folder of derived data once, however many processes ask at the same moment."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from asr.support.errors import InputError

Loaded = TypeVar("Loaded")
Stamps = dict[str, tuple[int, int]]

verified: Stamps = {}  # The folders that this process found or made current.
_trusted: Stamps = {}


@contextlib.contextmanager
def trusting(stamps: Stamps) -> Iterator[None]:
    """Within this block, take the folders that another process has just verified as current.

    Otherwise each rank would ask the file system about every audio file again.
    """
    _trusted.update(stamps)
    try:
        yield
    finally:
        _trusted.clear()


def cache_root(configured: str | None) -> Path:
    if configured:
        return Path(configured)
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "asr"  # noqa: PTH111
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    # Containers often have no writable home.
    return root if os.access(root, os.W_OK) else Path(tempfile.gettempdir()) / f"asr-{os.getuid()}"


def cached(
    folder: Path,
    is_current: Callable[[Path], bool],
    build: Callable[[Path], None],
    load: Callable[[Path], Loaded],
    continues: bool = False,
    setting: str = "data.cache_dir",
) -> Loaded:
    """Load `folder`, after `build` has filled it anew if it is missing or not current.

    Processes that mapped the files of an outdated folder keep reading them. With `continues`,
    `build` gets the files of an interrupted build. `setting` names what moves the cache.
    """
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), fallback_to_soft=False):
            if not _is_usable(folder, is_current):
                if not continues:
                    shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(exist_ok=True)
                try:
                    build(partial)
                    shutil.rmtree(folder, ignore_errors=True)
                    partial.rename(folder)
                finally:
                    if not continues:
                        shutil.rmtree(partial, ignore_errors=True)
            verified[str(folder)] = _stamp(folder)
            return load(folder)
    except OSError as error:
        at_fault = Path(os.fsdecode(error.filename or folder))
        if not (at_fault.is_relative_to(folder.parent) or folder.is_relative_to(at_fault)):
            raise InputError(f"{at_fault} cannot be read: {error.strerror}. Check it.") from None
        raise InputError(
            f"The cache {folder} cannot be built: {error}. Free some space or set {setting}."
        ) from None


def _stamp(folder: Path) -> tuple[int, int]:
    """Return a stamp that differs if the folder was rebuilt or is on another machine's disk."""
    status = folder.stat()
    return status.st_ino, status.st_mtime_ns


def _is_usable(folder: Path, is_current: Callable[[Path], bool]) -> bool:
    try:
        return _trusted.get(str(folder)) == _stamp(folder) or is_current(folder)
    except (OSError, ValueError, KeyError, EOFError):  # Missing or damaged.
        return False
