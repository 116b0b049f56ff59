"""The one way in which every command looks through a folder."""

import os
from collections.abc import Callable, Iterator


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def files_below(
    folder: str, on_folder: Callable[[str], None] | None = None, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Every file in sorted order, without the hidden ones. `on_folder` is told of each folder.

    Links to folders are followed, unless they lead to one that is `above`, or above that.
    """
    real = os.path.join(os.path.realpath(folder), "")  # noqa: PTH118
    if any(path.startswith(real) for path in above):
        return
    if on_folder:
        on_folder(folder)
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if is_visible(entry.name) and entry.is_dir():
            yield from files_below(entry.path, on_folder, (*above, real))
        elif is_visible(entry.name):
            yield entry.path
