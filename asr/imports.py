"""Import a Python file by path, under a name that cannot shadow an installed package."""

import importlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from asr.errors import InputError

# This module poses as a package whose children are folders, named by their path in hexadecimal.
# Any process can therefore import such a module from its name alone, as unpickling does.
__path__: list[str] = []
_PREFIX = f"{__name__}.folder_"


class _FolderFinder:
    @staticmethod
    def find_spec(name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        encoded = name.removeprefix(_PREFIX)
        if encoded == name or "." in encoded:
            return None
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [bytes.fromhex(encoded).decode()]
        return spec


sys.meta_path.append(_FolderFinder)


def import_file(path: Path, expose_siblings: bool = True) -> ModuleType:
    """`from . import sibling` always works in it, and `import sibling` if siblings are exposed."""
    folder = str(path.resolve().parent)
    if expose_siblings and folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    return importlib.import_module(f"{_PREFIX}{folder.encode().hex()}.{path.resolve().stem}")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra} extra ({error}). "
            f'Install it in the project\'s folder with: pip install ".[{extra}]"'
        ) from None
