"""Read rows of JSON and of delimited text, as people and spreadsheets save them."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asr.data.readers.source import Source
from asr.support.errors import InputError, shortlist
from asr.support.files import MAX_LINE_CHARACTERS

Row = tuple[str, dict[str, Any]]  # A row is its origin and its values by column name.
Lines = Iterator[tuple[int, str]]

_DELIMITERS = "\t,;|"
_MAX_TITLE_LINES = 50
_ROWS_LOOKED_AT = 1000  # This many rows show what each column's cells look like.
_JSON_START = re.compile(r'\s*(?=[{[])(\[\s*)?(\{\s*("|$|})|$|])')
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class MissingHeader(InputError):
    """A file is neither JSON nor a table with the columns that are needed."""


def read_rows(
    source: Source, path: Path, text_column: Callable[[list[str]], str | None]
) -> Iterator[Row]:
    """Read a file as JSON or as a table. Its content decides which, whatever the suffix.

    `text_column(cells)` returns the name of the text column if the cells are a header, else None.
    """
    lines, origin = source.lines(path), None
    for number, line in itertools.islice(lines, _MAX_TITLE_LINES):
        origin = origin or f"{path}, line {number}"
        if _JSON_START.match(line):
            return json_rows(source, path)
        for delimiter in _DELIMITERS:
            header = [name.strip().strip('"').strip() for name in line.split(delimiter)]
            if text := text_column(header):
                quoted = line.startswith('"') or delimiter in ",;"
                return table_rows(source, path, header, text, delimiter, quoted, lines)
    if origin:
        raise MissingHeader(
            f"{origin}: neither JSON nor a header that names an audio and a text column. Add a "
            "header such as `audio,text`, or name them in data.columns."
        )
    return iter(())


def json_rows(source: Source, path: Path) -> Iterator[Row]:
    """Read JSON lines, one array of objects, or one object of objects keyed by id."""
    start = [line.strip() for _, line in itertools.islice(source.lines(path), 2)] or [""]
    is_one_line_by_id = len(start) == 1 and re.match(r'\{\s*"[^"]*":\s*\{', start[0])
    is_document = start[0].startswith("[") or start[0] == "{" or is_one_line_by_id
    for origin, entry in (_document_entries if is_document else _line_entries)(source, path):
        if isinstance(entry, dict):
            yield origin, entry
        else:
            source.reject(origin, "not a JSON object. Write it as one, or remove it.")


def _line_entries(source: Source, path: Path) -> Iterator[tuple[str, Any]]:
    prefix, parse = f"{path}, line ", json.JSONDecoder(strict=False).decode
    for number, line in source.lines(path):
        origin = f"{prefix}{number}"
        try:
            yield origin, parse(line)
        except (ValueError, RecursionError) as error:
            source.reject(origin, f"{_not_json(error)}. Write one object a line.")


def _document_entries(source: Source, path: Path) -> Iterator[tuple[str, Any]]:
    """Read the entries of one JSON document, or of several in a row as jq writes them."""
    text = "\n".join(line for _, line in source.lines(path, keep_blank=True))
    entries: list[Any] = []
    position, decoder = 0, json.JSONDecoder(strict=False)
    while following := re.compile(r"\S").search(text, position):
        try:
            document, position = decoder.raw_decode(text, following.start())
        except (ValueError, RecursionError) as error:
            number = getattr(error, "lineno", 1)
            raise InputError(f"{path}, line {number}: {_not_json(error)}. Mend it.") from None
        if isinstance(document, dict) and all(isinstance(row, dict) for row in document.values()):
            document = [{"id": key, **value} for key, value in document.items()]
        entries += document if isinstance(document, list) else [document]
    return ((f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1))


def _not_json(error: Exception) -> str:
    return f"not valid JSON ({getattr(error, 'msg', 'it is nested too deeply')})"


def table_rows(
    source: Source,
    path: Path,
    header: list[str],
    text: str,
    delimiter: str,
    quoted: bool,
    lines: Lines,
) -> Iterator[Row]:
    """Yield the rows that follow a header. The column named `text` has the transcripts."""
    while not header[-1]:
        header.pop()
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}: the header has {twice[0]} twice. Rename one of the columns.")
    rows = _split_lines(source, path, header, delimiter, quoted, lines)
    start = list(itertools.islice(rows, _ROWS_LOOKED_AT))
    full = [cells for _, cells in start if len(cells) >= len(header)]
    shapes = [{_shape(cells[column]) for cells in full} for column in range(len(header))]
    short = []
    for origin, cells in itertools.chain(start, rows):
        if len(cells) < len(header):
            if doubt := _why_shifted(header, shapes, cells, header.index(text)):
                source.reject(origin, f"it lacks a cell, and {doubt}. Add the missing cell.")
                continue
            short.append(origin)
        yield origin, dict(zip(header, cells))
    if short:
        source.note(
            f"{len(short):,} rows have fewer cells than their header, and their last cells are "
            f"taken to be empty: {shortlist(short, 3)}."
        )


def _why_shifted(
    header: list[str], shapes: list[set[str]], cells: list[str], text: int
) -> str | None:
    """Return why a short row may lack a middle cell, not just empty last ones, or None."""
    last, shape = len(cells) - 1, _shape(cells[-1])
    if shape and shape in shapes[-1] and shape not in shapes[last]:
        return f"its {header[last]}, {cells[-1]!r}, looks like a {header[-1]}"
    # If the gap is before the text, each cell from there on is one of a later column.
    for shift in range(1, len(header) - last) if text <= last else ():
        moved = zip(cells[text:], shapes[text + shift :])
        if all(_shape(cell) in known or not cell for cell, known in moved) and cells[text]:
            return f"its {header[text]}, {cells[text]!r}, may be its {header[text + shift]}"
    return None


def _shape(cell: str) -> str:
    """Return a cell's pattern. Only numbers, dates and codes like `speaker7` keep their form."""
    is_code = not re.search(r"[^\W\d]", cell) or (" " not in cell and re.search(r"\d", cell))
    return re.sub(r"\d+", "0", cell) if is_code else "words"


def _split_lines(
    source: Source, path: Path, header: list[str], delimiter: str, quoted: bool, lines: Lines
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's cells. Unless `quoted`, stray quotes are text (Common Voice, LJ Speech)."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    for number, line in lines:
        origin, cells = f"{path}, line {number}", line.split(delimiter)
        if '"' in line and (quoted or any(cells[len(header) :]) or _are_all_quoted(cells)):
            following = lines if quoted else ()  # A quoted cell may go on over these.
            texts = (f"{text}\n" for _, text in itertools.chain([(number, line)], following))
            try:
                cells = next(
                    csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True)
                )
            except csv.Error as error:
                message = f"its quotes do not pair up ({error}). Double those inside a quoted cell."
                source.reject(origin, message)
                continue
        elif '""' in line:
            cells = [unquoted(cell) for cell in cells]
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            message = f"it has {len(cells)} cells and the header {len(header)}. Quote its text."
            source.reject(origin, message)
        elif any(cells) and cells[: len(header)] != header:  # Joined files repeat their header.
            yield origin, cells


def _are_all_quoted(cells: list[str]) -> bool:
    return all(_QUOTED.fullmatch(cell) for cell in cells if cell)


def unquoted(cell: str, uses_quotes: bool = False) -> str:
    """Strip the quotes around a cell if the file `uses_quotes` or the cell has doubled quotes."""
    is_quoted = (uses_quotes or '""' in cell) and _QUOTED.fullmatch(cell)
    return cell[1:-1].replace('""', '"') if is_quoted else cell
