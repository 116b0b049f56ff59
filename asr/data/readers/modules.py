"""Find a dataset module by name."""

from pathlib import Path
from types import ModuleType

from asr.support.errors import InputError, suggest
from asr.support.files import bundled
from asr.support.imports import import_file
from asr.support.log import log


def load_module(name: str) -> ModuleType:
    """A `.py` path, else `datasets/NAME.py` under the working folder, else the bundled module."""
    ours = bundled("datasets") / f"{name}.py"
    own = Path(name) if name.endswith(".py") else Path("datasets") / f"{name}.py"
    if own.is_file() and not (ours.is_file() and own.samefile(ours)):
        try:
            module = import_file(own)
            if _is_complete(module):
                return module
            fault = "has neither read_split nor a Preprocessor and a Dataset"
        except (ImportError, SyntaxError) as error:
            fault = f"cannot be imported ({error})"
        # A module that means to follow the protocol must not be replaced for a missing import.
        marks = (b"class Preprocessor", b"def read_split")
        if not ours.is_file() or any(mark in own.read_bytes() for mark in marks):
            raise InputError(f"The dataset module {own} {fault}. See docs/extending.md.")
        log.info(f"{own} {fault}, so the bundled {name} module is used.")
    if not ours.is_file():
        known = {p.stem for folder in (ours.parent, Path("datasets")) for p in folder.glob("*.py")}
        raise InputError(f"Unknown dataset {name}. {suggest(name, known)}")
    return import_file(ours, expose_siblings=False)


def is_bundled(module: ModuleType) -> bool:
    return Path(module.__file__ or "").parent == bundled("datasets").resolve()


def reads_utterances(module: ModuleType) -> bool:
    """Whether the trainer reads the audio itself, rather than through the module's `Dataset`."""
    dataset = getattr(module, "Dataset", None)
    return hasattr(module, "read_split") and (dataset is None or "reader" in vars(dataset))


def _is_complete(module: ModuleType) -> bool:
    return reads_utterances(module) or all(hasattr(module, x) for x in ("Preprocessor", "Dataset"))
