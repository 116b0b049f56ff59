"""Recognise the names that people give the three usual splits."""

import re
import unicodedata

SPLITS = ("train", "validation", "test")
OTHER_NAMES = {"validation": ("dev", "valid", "val"), "test": ("eval",)}
# The usual split that each name stands for.
USUAL_SPLITS = {"train": "train"} | {
    name: split for split, others in OTHER_NAMES.items() for name in (split, *others)
}

_IN_CELLS = USUAL_SPLITS | {
    "training": "train",
    "development": "validation",
    "testing": "test",
    "evaluation": "test",
}


def split_named_in(text: str) -> str | None:
    """Return the usual split that a word of the text names, as `dev-clean` names validation."""
    words = re.findall("[a-z]+", unicodedata.normalize("NFKC", text).lower())
    return next((_IN_CELLS[word] for word in words if word in _IN_CELLS), None)
