"""Read Audacity's exported labels: a start, an end and a text on each line, separated by tabs."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from asr.data.readers.annotations.tier import Annotation, Tier
from asr.data.readers.tables import unquoted
from asr.support.errors import InputError
from asr.support.files import read_lines

# A spreadsheet may have added quotes or exponents, or put another delimiter between the cells.
_TIME = r'"?(-?\d{1,9}(?:[.,]\d+)?(?:[eE][-+]?\d\d?)?)"?'
_LABEL = re.compile(rf"\s*{_TIME}( *[\t;,] *| +){_TIME}(?:(?:\2| *\t)(.*))?")
_LINES_LOOKED_AT = 20


def has_labels(path: Path) -> bool:
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    return are_labels(line for _, line in read_lines(path))


def are_labels(lines: Iterable[str]) -> bool:
    """Return True if any early line is a label, so that a title or broken line gets reported."""
    return any(map(_is_label, itertools.islice(lines, _LINES_LOOKED_AT)))


def _is_label(line: str) -> bool:
    """Tell a label from a text that opens with two numbers: a label has a tab or 4 decimals."""
    if not (match := _LABEL.fullmatch(line.rstrip())):
        return False
    start, delimiter, end, _ = match.groups()
    if "\t" in delimiter:
        return not (start.isdigit() and end.isdigit() and len(end) > 3)  # TIMIT counts samples.
    return bool(re.search(r"[.,]\d{4}", end))


def read_labels(path: Path) -> Tier:
    annotations = []
    for number, line in read_lines(path):
        if re.fullmatch(r'\s*"?\\.*|[\s;,]*', line):  # A backslash opens a label's frequencies.
            continue
        origin = f"{path}, line {number}"
        if not (match := _LABEL.fullmatch(line.rstrip())):
            raise InputError(
                f"{origin}: no label. Write a start, an end and a text, parted by tabs."
            )
        start, end = (float(time.replace(",", ".")) for time in match.group(1, 3))
        cell = (match[4] or "").strip()
        quoted = '"' in line[: match.start(1)] or match[2].strip() in (",", ";") or "\t" in cell
        if text := unquoted(cell, quoted):
            annotations.append(Annotation(max(start, 0), end, text, "", origin))
    return Tier("labels", path, annotations)
