"""The exceptions that a command reports as a message rather than a traceback."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple


class InputError(Exception):
    """The user's input is wrong. The message says where, what was found and what to do."""


class RunError(Exception):
    """The job cannot go on, for a reason that the message explains in full."""


class Finding(NamedTuple):
    """One problem that a check found in a corpus."""

    kind: str
    origin: str
    message: str  # What was found, and the fix.

    def __str__(self) -> str:
        return f"{self.origin}: {self.message}"


def explain_path(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}. Check that path."


def suggest(name: str, known: Iterable[str]) -> str:
    """Offer the nearest of the known names in a sentence, or all of them if none is near."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def shortlist(names: Iterable[str], limit: int = 5) -> str:
    """Join names for a message, and count those beyond the limit."""
    items = list(names)
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest
