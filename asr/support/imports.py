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
    """Import a file. `from . import sibling` works in it, and `import sibling` if exposed."""
    from asr.support import by_path

    folder = str(path.resolve().parent)
    if expose_siblings and folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    package = by_path.PREFIX + os.fsencode(folder).hex()
    return importlib.import_module(f"{package}.{path.resolve().stem}")


def import_plugin(reference: str, key: str) -> Any:
    """Import `module:Name` or `file.py:Name`. Errors name the config's `key`."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"{key}: write {reference} as module:Name or file.py:Name.")
    if (is_file := source.endswith(".py")) and not Path(source).is_file():
        raise InputError(f"{key}: {source} does not exist. Correct the path.")
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, and the `asr` script does not.
        sys.path.append(str(Path.cwd()))
    try:
        module = import_file(Path(source)) if is_file else importlib.import_module(source)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"{key}: {source} cannot be imported ({error}). Correct it.") from None
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{key}: {source} has no {name}. {suggest(name, known)}")
    return getattr(module, name)


def make_plugin(reference: str, key: str, base: type, *arguments: Any, **options: Any) -> Any:
    """Instantiate the class that `reference` names, which must derive from `base`."""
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
