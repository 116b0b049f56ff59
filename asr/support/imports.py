"""Import the code that a config names, and optional dependencies."""

import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from asr.support.errors import InputError, suggest


def import_file(path: Path, expose_siblings: bool = True) -> ModuleType:
    """`from . import sibling` always works in it, and `import sibling` if siblings are exposed."""
    from asr.support import by_path

    folder = str(path.resolve().parent)
    if expose_siblings and folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    package = by_path.PREFIX + os.fsencode(folder).hex()
    return importlib.import_module(f"{package}.{path.resolve().stem}")


def import_plugin(reference: str, key: str) -> Any:
    """What `module:Name` or `file.py:Name` names. `key` is where the config says so."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"{key}: write {reference} as module:Name or file.py:Name.")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{key}: {place} does not exist. Correct the path.")
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, and the `asr` script does not.
        sys.path.append(str(Path.cwd()))
    try:
        is_file = place.endswith(".py")
        module = import_file(Path(place)) if is_file else importlib.import_module(place)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"{key}: {place} cannot be imported ({error}). Correct it.") from None
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{key}: {place} has no {name}. {suggest(name, known)}")
    return getattr(module, name)


def make_plugin(reference: str, key: str, base: type, *arguments: Any, **options: Any) -> Any:
    """An instance of the class that `reference` names, which must derive from `base`."""
    kind = import_plugin(reference, key)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{key}: {reference} must be a subclass of {base.__name__}.")
    try:
        inspect.signature(kind).bind(*arguments, **options)
    except TypeError as error:
        raise InputError(f"{key}: {reference} does not take these keys: {error}.") from None
    return kind(*arguments, **options)


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra} extra ({error}). "
            f'Install it in the project\'s folder with: pip install ".[{extra}]"'
        ) from None
