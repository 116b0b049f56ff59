"""Read and extend a file of corrections: what a person decided about utterances, one on each line.

Lines are only ever added, and the last one about an utterance holds. The manual lists the keys.
"""

import contextlib
import datetime
import fcntl
import itertools
import json
import os
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from asr.data.corpus import identity
from asr.support.errors import InputError
from asr.support.files import (
    as_bytes,
    as_json,
    check_version,
    file_state,
    flush_folder,
    read_lines,
    writing,
)
from asr.support.log import log_once

FORMAT_VERSION = 1
SUFFIX = ".corrections"  # No reader takes a file with this ending for a list of utterances.

Decision = Literal["accept", "edit", "drop", "undo"]

_LINE_START = b'{"version"'


class Correction(NamedTuple):
    identity: str
    decision: Decision
    text: str = ""  # The text that the person accepted or wrote.
    origin: str = ""  # The file and line, for messages.


def read(path: Path) -> dict[str, Correction]:
    """Return the decision that holds for each identity, with the latest one last."""
    corrections: dict[str, Correction] = {}
    for number, line in _whole_lines(path):
        correction = _parse(line, f"{path}, line {number}")
        corrections.pop(correction.identity, None)
        if correction.decision != "undo":
            corrections[correction.identity] = correction
    return corrections


def check_text(text: str, origin: str) -> None:
    if bad := next((c for c in text if c == "\0" or "\ud800" <= c <= "\udfff"), None):
        raise InputError(f"{origin}: the text has U+{ord(bad):04X}, which is no letter. Remove it.")


class CorrectionsFile:
    """The file that a review writes. Other servers and editors may change it between decisions."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._state: list[int] = []
        self._corrections: dict[str, Correction] = {}

    def current(self) -> dict[str, Correction]:
        if (state := file_state(str(self.path))) != self._state:
            self._corrections, self._state = read(self.path) if state else {}, state
        return self._corrections

    def add(self, correction: Correction, name: str, was: str) -> None:
        """Return once the decision is on the disk. `name` and `was` are for people to read."""
        row = {"version": FORMAT_VERSION, "id": name, "identity": correction.identity}
        row["decision"] = correction.decision
        row |= {"text": correction.text} if correction.decision in ("accept", "edit") else {}
        row |= {"was": was} if correction.decision in ("edit", "drop") else {}
        row["time"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        with (
            writing(self.path, "The earlier decisions are safe."),
            self.path.open("a+b", 0) as file,
        ):
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            corrections, content = self.current().copy(), self.path.read_bytes()
            whole = content.removesuffix(_unfinished_line(content))
            line = as_json(row) if whole[-1:] in (b"", b"\n", b"\r") else f"\n{as_json(row)}"
            if not json.detect_encoding(whole[:4]).startswith("utf-8"):
                raise InputError(f"{self.path} cannot be added to as it is. Save it as UTF-8.")
            file.truncate(len(whole))
            try:
                rest = memoryview(as_bytes(line))
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(len(whole))
                raise
            if not whole:
                flush_folder(self.path.parent)
            corrections.pop(correction.identity, None)
            if correction.decision != "undo":
                corrections[correction.identity] = correction
            self._corrections, self._state = corrections, file_state(str(self.path))


def _whole_lines(path: Path) -> list[tuple[int, str]]:
    """Read the lines, but for a last one whose writing a power cut has interrupted."""
    count = None
    with contextlib.suppress(OSError):  # `read_lines` explains it.
        if _unfinished_line(content := path.read_bytes()):
            count = len(content.splitlines()) - 1
            log_once(f"{path}, line {count + 1}: this decision is cut short, and is passed over.")
    lines = itertools.islice(read_lines(path, keep_blank=True), count)
    return [(number, line) for number, line in lines if line.strip()]


def _unfinished_line(content: bytes) -> bytes:
    last = content[max(content.rfind(b"\n"), content.rfind(b"\r")) + 1 :]
    if last.startswith(_LINE_START) or _LINE_START.startswith(last):
        try:
            json.loads(last)
        except (ValueError, RecursionError):
            return last
    return b""


def _parse(line: str, origin: str) -> Correction:
    try:
        row = json.loads(line)
        check_version(row["version"], FORMAT_VERSION, origin)
        written, decision = row["identity"], row["decision"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f'{origin}: not a correction, which is JSON with a "version", an "identity" and a '
            '"decision". Mend the line, or give the file that asr.serve --review writes.'
        ) from None
    if not (isinstance(written, str) and identity.is_identity(written)):
        raise InputError(f"{origin}: {written!r} is no identity. Restore it, or remove the line.")
    if decision not in (decisions := get_args(Decision)):
        raise InputError(f"{origin}: the decision is {decision!r}. Write {', '.join(decisions)}.")
    text = row.get("text") if decision in ("accept", "edit") else ""
    if not isinstance(text, str):
        raise InputError(f'{origin}: it has no "text" as a string. Add the right transcript.')
    check_text(text, origin)
    return Correction(written, decision, text, origin)
