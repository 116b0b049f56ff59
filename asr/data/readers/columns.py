"""Turn rows into utterances, whichever of the usual names their columns have."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rapidfuzz import fuzz

from asr.data.audio.marks import mark_of_content
from asr.data.corpus.identity import of_whole_recording
from asr.data.readers.segments import Cutter, Layout, as_seconds
from asr.data.readers.source import Source
from asr.data.readers.tables import MissingHeader, Row, read_rows, table_rows
from asr.data.utterance import Audio, ModelLabelled, Utterance
from asr.support.errors import InputError, shortlist

# The first name that a list has wins. SpeechBrain's come first, as its lists have many others.
_NAMES = {
    "audio": "wav audio audio_filepath audio_path audio_file wav_filename wav_path file_name path "
    "filepath file_path filename file",
    "text": "wrd text sentence transcript transcription normalized_text words",
    "id": "id utt_id utterance_id utt key",
    "speaker": "speaker speaker_id spk_id spk speaker_name client_id label",
    "language": "language lang locale",
    "duration": "duration length seconds",
    "offset": "offset",
    "start": "start start_time",
    "end": "end stop end_time",
    "channel": "channel channel_selector",
    "labelled_by": "labelled_by",
    "split": "split subset partition set",
}
_ROWS_LOOKED_AT = 50  # This many rows tell a list of utterances from another file.
_HEADERLESS_DELIMITERS = "|\t"  # Commas and semicolons may be part of a text.
_HEADERLESS_ROWS = 20  # This many rows decide the layout of a list without a header.
_LEAST_SIMILARITY = 60  # A text and its normalised form are at least this similar, in percent.
_ROLES_OF_SEGMENTS = ("offset", "start", "end", "channel")  # Embedded audio is never cut.


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """Return the column of this name, whatever its case and its spaces."""
    return next((name for name in names if name and _plain(name) == _plain(wanted)), None)


def find_columns(names: Iterable[str], source: Source) -> dict[str, list[str]]:
    """Return the candidate columns for each role, best first."""
    by_plain = {_plain(name): name for name in names if name}
    chosen: dict[Any, str] = source.config.columns
    columns = {}
    for role, usual in _NAMES.items():
        candidates = map(_plain, [chosen[role]] if role in chosen else usual.split())
        columns[role] = [by_plain[name] for name in dict.fromkeys(candidates) if name in by_plain]
    return columns


def _rows_of(source: Source, path: Path) -> Iterator[Row]:
    def text_column(names: list[str]) -> str | None:
        columns = find_columns(names, source)
        return columns["text"][0] if columns["audio"] and columns["text"] else None

    def is_header_of_ids(names: list[str]) -> bool:
        columns = find_columns(names, source)
        return names[0] in columns["id"] and names[1:] == columns["text"]

    try:
        return read_rows(source, path, text_column)
    except MissingHeader:
        if (rows := _rows_without_header(source, path, is_header_of_ids)) is None:
            raise
        return rows


def why_no_list(source: Source, path: Path) -> str | None:
    """Return why the file is not a list of utterances, or None if an early row is an utterance."""
    source.depends_on(path)
    scratch = Source(source.config)  # This is only a guess, so keep its findings out of `source`.
    try:
        for _, row in itertools.islice(_rows_of(scratch, path), _ROWS_LOOKED_AT):
            if (columns := find_columns(row, source))["audio"] and columns["text"]:
                return None
    except InputError as error:
        return str(error)
    if scratch.findings:
        return str(scratch.findings[0])
    return f'{path} has no entry with an "audio" and a "text". data.columns names other keys.'


def read_subset(
    source: Source, name: str, suffixes: Iterable[str], duration_cuts: bool = False
) -> Iterator[Utterance]:
    """Read the utterances of the list that is named for a subset, or of a folder's only list."""
    path = source.list_file(name, suffixes, lambda other: not why_no_list(source, other))
    return read_list(source, path, duration_cuts)


def read_list(source: Source, path: Path, duration_cuts: bool = False) -> Iterator[Utterance]:
    """Read the utterances of a JSON or delimited list with an audio and a text column."""

    def rows(reader: Source) -> Iterator[tuple[str, Layout, dict[str, Any], dict[str, Any]]]:
        layouts: dict[tuple[str, ...], Layout] = {}
        for origin, row in _rows_of(reader, path):
            if (layout := layouts.get(names := tuple(row))) is None:
                layout = layouts[names] = choose_columns(names, reader, path)
            cells = {role: row[column] for role, column in layout.items()}
            if isinstance(cells.get("audio"), dict):
                cells["audio"] = cells["audio"].get("path")
            yield origin, layout, cells, row

    def list_paths() -> Iterator[str]:
        return (str(cells.get("audio")) for _, _, cells, _ in rows(Source(source.config)))

    cutter = Cutter(source, str(path), duration_cuts, list_paths)
    untranscribed: list[str] = []
    for origin, layout, cells, row in rows(source):
        written, text = cells.get("audio"), cells.get("text")
        if "split" in cells and not (as_name(cells["split"]) or as_name(text)):
            untranscribed.append(origin)
        elif not written or not isinstance(written, str):
            source.reject(origin, 'it has no "audio" path. Add one, or set data.columns.')
        elif not isinstance(text, str) and type(text) is not int:
            source.reject(origin, 'it has no "text" as a string. Add one, or set data.columns.')
        else:
            try:
                recording = source.locate_recording(written, path)
                where = cutter.cut(recording, written, cells, layout, origin)
            except ValueError as error:
                source.reject(origin, str(error))
                continue
            name, speaker = as_name(cells.get("id")), as_name(cells.get("speaker"))
            seconds = as_seconds(cells.get("duration"))
            kind = utterance_class(cells.get("labelled_by"))
            split, language = as_name(cells.get("split")), as_name(cells.get("language"))
            yield kind(name, where, str(text), speaker, seconds, origin, "", split, language, row)
    cutter.note()
    if untranscribed:
        source.note(
            f"{len(untranscribed):,} rows have neither a text nor a split, and are left out: "
            f"{shortlist(untranscribed, 3)}."
        )


def choose_columns(names: Iterable[str], source: Source, path: Path) -> Layout:
    columns = find_columns(names, source)
    for role in ("audio", "text"):
        if len(columns[role]) > 1:
            source.note(
                f"{path}: the {role} is taken from {columns[role][0]}, and not from "
                f"{' or '.join(columns[role][1:])}. data.columns chooses."
            )
    return {role: candidates[0] for role, candidates in columns.items() if candidates}


def utterance_class(value: Any) -> type[Utterance]:
    return ModelLabelled if as_name(value).lower() == "model" else Utterance


def as_name(value: Any) -> str:
    return "" if value is None or value != value else str(value).strip()


def _rows_without_header(
    source: Source, path: Path, is_header: Callable[[list[str]], bool]
) -> Iterator[Row] | None:
    """Read LJ Speech's layout, a recording's id or path and then its text, or return None.

    The first cells must name recordings. `is_header` recognises a line such as `id|text`.
    """
    start = [line for _, line in itertools.islice(source.lines(path), _HEADERLESS_ROWS)]
    for delimiter in _HEADERLESS_DELIMITERS:
        rows = [[cell.strip() for cell in line.split(delimiter)] for line in start]
        rows = [cells for cells in rows if len(cells) > 1 and any(cells)]
        scratch, names = Source(source.config), [cells[0].strip('"') for cells in rows]
        existing = [name for name in names if Path(scratch.locate_recording(name, path)).is_file()]
        has_header = bool(rows) and len(rows[0]) == 2 and is_header(rows[0])
        # A first line that is unlike the others is the header of some other table.
        if existing and (has_header or _mask_digits(names[0]) in map(_mask_digits, existing)):
            lines = itertools.islice(source.lines(path), has_header, None)
            header = _guess_header(source, path, rows)
            return table_rows(source, path, header, "text", delimiter, False, lines)
    return None


def _mask_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _guess_header(source: Source, path: Path, rows: list[list[str]]) -> list[str]:
    """Name the columns. LJ Speech repeats each text with numbers in words; others add a speaker."""
    widths = [max(number for number, cell in enumerate(cells, 1) if cell) for cells in rows]
    if (width := statistics.mode(widths)) <= 2:
        return ["audio", "text"]
    pairs = [cells[1:3] for cells, row_width in zip(rows, widths) if row_width == width]
    similarities = [fuzz.ratio(a.lower(), b.lower()) if a else 100 for a, b in pairs]
    if width > 3 or statistics.median(similarities) < _LEAST_SIMILARITY:
        raise MissingHeader(
            f"{path} has {width} columns and no header, so which one is the text is not known. Add "
            "a first line such as `audio|speaker|text`."
        )
    source.note(f"{path} has each text twice, as LJ Speech does. The second form is read.")
    return ["audio", "as written", "text"]


class EmbeddedRows:
    """Turn the rows of a Hugging Face Parquet or Arrow file, which hold audio, into utterances."""

    def __init__(self, source: Source, path: Path, names: list[str]) -> None:
        layout = choose_columns(names, source, path)
        if "audio" not in layout or "text" not in layout:
            raise InputError(
                f"{path} has the columns {', '.join(names)}. Say in data.columns which "
                "hold the audio and the text."
            )
        self._source, self._path, self._number = source, path, 0
        self.layout = {
            role: name for role, name in layout.items() if role not in _ROLES_OF_SEGMENTS
        }
        scored_by = [find_column(name, names) for name in source.config.score_by]
        self.columns = list(dict.fromkeys([*self.layout.values(), *filter(None, scored_by)]))
        self._unread = dict.fromkeys(names)

    def utterance(self, row: dict[str, Any], embedded: Audio | None) -> Utterance | None:
        """Convert the next row, or return None if it is faulty. `embedded` locates its bytes."""
        self._number += 1
        source, origin = self._source, f"{self._path}, row {self._number}"
        cells = {role: row[column] for role, column in self.layout.items()}
        cell, text = cells["audio"], cells["text"]
        if not isinstance(cell, dict):
            cell = {"bytes" if isinstance(cell, bytes) else "path": cell}
        content, written = cell.get("bytes"), cell.get("path") or ""
        if "array" in cell or isinstance(written, list):
            message = "its audio is an array of samples. Cast that column to datasets.Audio()."
            source.reject(origin, message, "unreadable audio")
        elif text is None or not (content or written):
            source.reject(origin, "its audio or its text is missing. Remove the row.")
        elif not isinstance(text, str):
            source.reject(origin, f"its {self.layout['text']} is no string. Set data.columns.text.")
        elif content and not embedded:
            source.reject(origin, "its file is compressed. Write it again with save_to_disk.")
        else:
            where = embedded if content and embedded else Audio(source.locate(written, self._path))
            return utterance_class(cells.get("labelled_by"))(
                as_name(cells.get("id")) or Path(written).stem,
                where,
                text,
                as_name(cells.get("speaker")),
                as_seconds(cells.get("duration")),
                origin,
                of_whole_recording(mark_of_content(content)) if content else "",
                as_name(cells.get("split")),
                as_name(cells.get("language")),
                self._unread | row,
            )
        return None
