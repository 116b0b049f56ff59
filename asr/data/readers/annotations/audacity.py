"""The labels that Audacity exports: a start, an end and a text on each line, parted by tabs."""

import re
from pathlib import Path

from asr.data.readers.annotations.tier import Annotation, Tier
from asr.support.errors import InputError
from asr.support.files import read_lines

_TIME = r"(-?\d{1,9}(?:[.,]\d+)?)"
_LABEL = re.compile(rf"\s*{_TIME}[\t ]+{_TIME}(?:[\t ]+(.*))?")
# Spaces part the fields of a file that was retyped, and then the times must look like Audacity's.
_FIRST_LABEL = re.compile(
    r"\s*(-?\d+[.,]\d+ *\t *[\d.,]+|\d+ *\t *\d+[.,]\d+|(\d+[.,]\d{3,} +){2})"
)


def has_labels(path: Path) -> bool:
    return (
        path.suffix.lower() == ".txt"
        and path.is_file()
        and are_labels(next(read_lines(path), (0, ""))[1])
    )


def are_labels(first_line: str) -> bool:
    return bool(_FIRST_LABEL.match(first_line))


def read_labels(path: Path) -> Tier:
    annotations = []
    for number, line in read_lines(path):
        if line.lstrip().startswith("\\"):  # The frequencies of the label above.
            continue
        origin = f"{path}, line {number}"
        if not (match := _LABEL.fullmatch(line)):
            raise InputError(
                f"{origin}: no label. Write a start, an end and a text, parted by tabs."
            )
        start, end = (float(time.replace(",", ".")) for time in match.group(1, 2))
        if text := (match[3] or "").strip():
            annotations.append(Annotation(max(start, 0), end, text, "", origin))
    return Tier("labels", path, annotations)
