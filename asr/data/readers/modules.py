"""Find a dataset module by name."""

from pathlib import Path
from types import ModuleType

from asr.support.errors import InputError, suggest
from asr.support.files import bundled
from asr.support.imports import import_file
from asr.support.log import log


def load_module(name: str) -> ModuleType:
    """Import a `.py` path, else `datasets/NAME.py` in the working folder, else the bundled one."""
    bundled_path = bundled("datasets") / f"{name}.py"
    user_path = Path(name) if name.endswith(".py") else Path("datasets") / f"{name}.py"
    if user_path.is_file() and not (bundled_path.is_file() and user_path.samefile(bundled_path)):
        try:
            module = import_file(user_path)
            if _is_complete(module):
                return module
            fault = "has neither read_split nor a Preprocessor and a Dataset"
        except (ImportError, SyntaxError) as error:
            fault = f"cannot be imported ({error})"
        # A module that means to follow the protocol must not be replaced for a missing import.
        marks = (b"class Preprocessor", b"def read_split")
        if not bundled_path.is_file() or any(mark in user_path.read_bytes() for mark in marks):
            raise InputError(f"The dataset module {user_path} {fault}. See docs/extending.md.")
        log.info(f"{user_path} {fault}, so the bundled {name} module is used.")
    if not bundled_path.is_file():
        folders = bundled_path.parent, Path("datasets")
        known = {path.stem for folder in folders for path in folder.glob("*.py")}
        raise InputError(f"Unknown dataset {name}. {suggest(name, known)}")
    return import_file(bundled_path, expose_siblings=False)


def is_bundled(module: ModuleType) -> bool:
    return Path(module.__file__ or "").parent == bundled("datasets").resolve()


def reads_utterances(module: ModuleType) -> bool:
    """Return True if the trainer reads the audio itself, not through the module's `Dataset`."""
    dataset = getattr(module, "Dataset", None)
    return hasattr(module, "read_split") and (dataset is None or "reader" in vars(dataset))


def _is_complete(module: ModuleType) -> bool:
    has_classes = hasattr(module, "Preprocessor") and hasattr(module, "Dataset")
    return reads_utterances(module) or has_classes
