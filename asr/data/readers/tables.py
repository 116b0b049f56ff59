"""Rows of JSON and of delimited text, as people and spreadsheets save them."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from asr.data.readers.source import Source
from asr.support.errors import InputError, shortlist
from asr.support.files import MAX_LINE_CHARACTERS

Row = tuple[str, dict[str, Any]]  # Its origin, and its values by name.
Lines = Iterator[tuple[int, str]]

_DELIMITERS = "\t,;|"
_MAX_TITLE_LINES = 50
_ROWS_LOOKED_AT = 1000  # To learn what each column's cells look like.
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_rows(source: Source, path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """The content decides between JSON and a table, whatever the suffix."""
    lines = source.lines(path)
    start = list(itertools.islice(lines, _MAX_TITLE_LINES))
    for at, (_, line) in enumerate(start):
        if line.lstrip().startswith(("{", "[")) and re.match(
            r'\s*(\[\s*)?(\{\s*("|$|})|$|])', line
        ):
            break
        for delimiter in _DELIMITERS:
            header = [name.strip().strip('"').strip() for name in line.split(delimiter)]
            if is_header(header):
                rest = itertools.chain(start[at + 1 :], lines)
                return _table_rows(source, path, header, delimiter, line.startswith('"'), rest)
    else:
        if start:
            raise InputError(
                f"{path}, line {start[0][0]}: neither JSON nor a header that names an audio and a "
                "text column. Add a header such as `audio,text`, or name them in data.columns."
            )
    return json_rows(source, path, itertools.chain(start, lines))


def json_rows(source: Source, path: Path, lines: Lines | None = None) -> Iterator[Row]:
    """JSON lines, one array of objects, or one object of objects by id."""
    lines = lines or source.lines(path)
    start = list(itertools.islice(lines, 2))
    first = start[0][1].strip() if start else ""
    everything = itertools.chain(start, lines)
    if (
        first.startswith("[")
        or first == "{"
        or (len(start) == 1 and re.match(r'\{\s*"[^"]*":\s*\{', first))
    ):
        yield from _document_rows(source, path, list(everything))
        return
    prefix, parse = f"{path}, line ", json.JSONDecoder(strict=False).decode
    for number, line in everything:
        try:
            row = parse(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply")
            source.reject(
                f"{prefix}{number}", f"not valid JSON ({reason}). Write one object a line."
            )
            continue
        if isinstance(row, dict):
            yield f"{prefix}{number}", row
        else:
            source.reject(f"{prefix}{number}", "not a JSON object. Write one object a line.")


def _document_rows(source: Source, path: Path, lines: list[tuple[int, str]]) -> Iterator[Row]:
    text, decoder = "\n".join(line for _, line in lines), json.JSONDecoder(strict=False)
    entries: list[Any] = []
    at = 0
    while following := re.compile(r"\S").search(text, at):
        try:
            document, at = decoder.raw_decode(text, following.start())
        except (ValueError, RecursionError) as error:
            number = lines[getattr(error, "lineno", 1) - 1][0]
            reason = getattr(error, "msg", "it is nested too deeply")
            raise InputError(
                f"{path}, line {number}: not valid JSON ({reason}). Mend it."
            ) from None
        if isinstance(document, dict) and all(isinstance(v, dict) for v in document.values()):
            document = [{"id": key, **value} for key, value in document.items()]
        entries += document if isinstance(document, list) else [document]
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, dict):
            yield f"{path}, entry {number}", entry
        else:
            source.reject(f"{path}, entry {number}", "not a JSON object. Remove it.")


def _table_rows(
    source: Source, path: Path, header: list[str], delimiter: str, quoted: bool, lines: Lines
) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    while header and not header[-1]:
        header.pop()
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}: the header has {twice[0]} twice. Rename one of the columns.")
    rows = _cells(source, path, header, delimiter, quoted, lines)
    start = list(itertools.islice(rows, _ROWS_LOOKED_AT))
    full = [cells for _, cells in start if len(cells) >= len(header)]
    shapes = [{_shape(cells[column]) for cells in full} for column in range(len(header))]
    short = []
    for origin, cells in itertools.chain(start, rows):
        if len(cells) < len(header):
            shape, own = _shape(cells[-1]), len(cells) - 1
            if cells[-1] and shape in shapes[-1] and shape not in shapes[own]:
                source.reject(
                    origin,
                    f"it has {len(cells)} cells and the header {len(header)}, and its "
                    f"{header[own]}, {cells[-1]!r}, looks like a {header[-1]}. Add the missing "
                    "cell.",
                )
                continue
            short.append(origin)
        yield origin, dict(zip(header, cells))
    if short:
        source.note(
            f"{len(short):,} rows have fewer cells than their header, and their last cells are "
            f"taken to be empty: {shortlist(short, 3)}."
        )


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _cells(
    source: Source, path: Path, header: list[str], delimiter: str, quoted: bool, lines: Lines
) -> Iterator[tuple[str, list[str]]]:
    for number, line in lines:
        origin = f"{path}, line {number}"
        try:
            if '"' not in line:
                cells = line.split(delimiter)
            elif quoted or delimiter in ",;":
                # A quoted cell may go on over the following lines.
                following = (f"{text}\n" for _, text in lines)
                cells = _split_quoted(itertools.chain([f"{line}\n"], following), delimiter)
            else:
                cells = _split_with_literal_quotes(line, delimiter, len(header))
        except csv.Error as error:
            message = f"its quotes do not pair up ({error}). Double those inside a quoted cell."
            source.reject(origin, message)
            continue
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            message = f"it has {len(cells)} cells and the header {len(header)}. Quote its text."
            source.reject(origin, message)
        elif any(cells) and cells[: len(header)] != header:  # Joined files repeat their header.
            yield origin, cells


def _split_quoted(lines: Iterable[str], delimiter: str) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True))


def _split_with_literal_quotes(line: str, delimiter: str, columns: int) -> list[str]:
    """Common Voice and LJ Speech never quote: quotes are text unless quoting explains them."""
    cells = line.split(delimiter)
    if any(cells[columns:]) or all(_QUOTED.fullmatch(cell) for cell in cells if cell):
        return _split_quoted([line], delimiter)
    return [
        cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED.fullmatch(cell) else cell
        for cell in cells
    ]
