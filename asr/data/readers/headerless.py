"""Lists in LJ Speech's layout: a recording's id or path and its text, with no header."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from rapidfuzz import fuzz

from asr.data.readers.source import Source
from asr.data.readers.tables import MissingHeader, Row, table_rows

_DELIMITERS = "|\t"  # A text may hold the others.
_ROWS_LOOKED_AT = 20
_LEAST_SIMILARITY = 60  # In percent, of a text and its normalised form.


def rows_without_header(
    source: Source, path: Path, is_header: Callable[[list[str]], bool]
) -> Iterator[Row] | None:
    """None unless the first cells name recordings. `is_header` knows a line such as `id|text`."""
    start = [line for _, line in itertools.islice(source.lines(path), _ROWS_LOOKED_AT)]
    for delimiter in _DELIMITERS:
        rows = [[cell.strip() for cell in line.split(delimiter)] for line in start]
        rows = [cells for cells in rows if len(cells) > 1 and any(cells)]
        scratch, names = Source(source.config), [cells[0].strip('"') for cells in rows]
        found = [name for name in names if Path(scratch.locate_recording(name, path)).is_file()]
        has_header = bool(rows) and len(rows[0]) == 2 and is_header(rows[0])
        # A first line that is unlike the others is the header of some other table.
        if found and (has_header or _form_of(names[0]) in map(_form_of, found)):
            lines = itertools.islice(source.lines(path), has_header, None)
            header = _header_for(source, path, rows)
            return table_rows(source, path, header, "text", delimiter, False, lines)
    return None


def _form_of(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _header_for(source: Source, path: Path, rows: list[list[str]]) -> list[str]:
    """LJ Speech has each text twice, the second with numbers in words. Others add a speaker."""
    widths = [max(number for number, cell in enumerate(cells, 1) if cell) for cells in rows]
    if (width := statistics.mode(widths)) <= 2:
        return ["audio", "text"]
    pairs = [cells[1:3] for cells, own in zip(rows, widths) if own == width]
    similarities = [fuzz.ratio(a.lower(), b.lower()) if a else 100 for a, b in pairs]
    if width > 3 or statistics.median(similarities) < _LEAST_SIMILARITY:
        raise MissingHeader(
            f"{path} has {width} columns and no header, so which one is the text is not known. Add "
            "a first line such as `audio|speaker|text`."
        )
    source.note(f"{path} has each text twice, as LJ Speech does. The second form is read.")
    return ["audio", "as written", "text"]
