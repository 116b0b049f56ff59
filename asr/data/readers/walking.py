"""List the files below a folder of recordings."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from asr.support.files import is_visible
from asr.text.preprocessor import SETTINGS_FILE


def files_below(
    folder: str, on_folder: Callable[[str], None] | None = None, ancestors: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield every visible file in sorted order, and call `on_folder` with each folder.

    Links to folders are followed, unless they lead back to one of `ancestors` or above it.
    """
    real = os.path.join(os.path.realpath(folder), "")  # noqa: PTH118
    if any(path.startswith(real) for path in ancestors):
        return
    if on_folder:
        on_folder(folder)
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if is_visible(entry.name)]
    for entry in sorted(entries, key=lambda entry: entry.name):
        if not entry.is_dir():
            yield entry.path
        elif not _is_run_folder(Path(entry.path)):
            yield from files_below(entry.path, on_folder, (*ancestors, real))


def _is_run_folder(folder: Path) -> bool:
    """A run may lie inside its corpus, where its tokens and shards must not pass for speech."""
    is_described = (folder / ".written").exists() and (folder / SETTINGS_FILE).exists()
    return is_described or (folder / "adapt/journal.json").exists()
