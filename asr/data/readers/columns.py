"""Turn rows into utterances, whichever of the usual names their columns have."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asr.data.readers.headerless import rows_without_header
from asr.data.readers.segments import Cutter, Layout, as_seconds
from asr.data.readers.source import Source
from asr.data.readers.tables import MissingHeader, Row, read_rows
from asr.data.utterance import ModelLabelled, Utterance
from asr.support.errors import InputError, shortlist

# The first name that a list has wins. SpeechBrain's own come first, as its lists have many others.
_NAMES = {
    "audio": "wav audio audio_filepath audio_path audio_file wav_filename wav_path file_name path "
    "filepath file_path filename file",
    "text": "wrd text sentence transcript transcription normalized_text words",
    "id": "id utt_id utterance_id utt key",
    "speaker": "speaker speaker_id spk_id spk speaker_name client_id label",
    "duration": "duration length seconds",
    "offset": "offset",
    "start": "start start_time",
    "end": "end stop end_time",
    "channel": "channel channel_selector",
    "labelled_by": "labelled_by",
    "split": "split subset partition set",
}
_ROWS_LOOKED_AT = 50  # To tell a list of utterances from another file.


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def find_columns(names: Iterable[str], source: Source) -> dict[str, list[str]]:
    """For each role, the columns that could have it, the best first."""
    by_plain = {_plain(name): name for name in names if name}
    chosen: dict[Any, str] = source.config.columns
    return {
        role: [
            by_plain[name]
            for name in dict.fromkeys(
                map(_plain, [chosen[role]] if role in chosen else usual.split())
            )
            if name in by_plain
        ]
        for role, usual in _NAMES.items()
    }


def _rows_of(source: Source, path: Path) -> Iterator[Row]:
    def text_column(names: list[str]) -> str | None:
        found = find_columns(names, source)
        return found["text"][0] if found["audio"] and found["text"] else None

    def is_header_of_ids(names: list[str]) -> bool:
        found = find_columns(names, source)
        return names[0] in found["id"] and names[1:] == found["text"]

    try:
        return read_rows(source, path, text_column)
    except MissingHeader:
        if (rows := rows_without_header(source, path, is_header_of_ids)) is None:
            raise
        return rows


def why_no_list(source: Source, path: Path) -> str | None:
    """Why this file is no list of utterances, or None if one of its first rows is one."""
    source.depends_on(path)
    scratch = Source(source.config)  # Its findings are those of a guess.
    try:
        for _, row in itertools.islice(_rows_of(scratch, path), _ROWS_LOOKED_AT):
            if (found := find_columns(row, source))["audio"] and found["text"]:
                return None
    except InputError as error:
        return str(error)
    if scratch.findings:
        return str(scratch.findings[0])
    return f'{path} has no entry with an "audio" and a "text". data.columns names other keys.'


def read_subset(
    source: Source, name: str, suffixes: Iterable[str], duration_cuts: bool = False
) -> Iterator[Utterance]:
    """The utterances of the list that is named for a subset, or of a folder's only list."""
    path = source.list_file(name, suffixes, lambda other: not why_no_list(source, other))
    return read_list(source, path, duration_cuts)


def read_list(source: Source, path: Path, duration_cuts: bool = False) -> Iterator[Utterance]:
    """The utterances of a JSON or delimited list with an audio and a text column."""

    def rows(reader: Source) -> Iterator[tuple[str, Layout, dict[str, Any]]]:
        layouts: dict[tuple[str, ...], Layout] = {}
        for origin, row in _rows_of(reader, path):
            if (layout := layouts.get(names := tuple(row))) is None:
                layout = layouts[names] = choose_columns(names, reader, path)
            cells = {role: row[column] for role, column in layout.items()}
            if isinstance(cells.get("audio"), dict):
                cells["audio"] = cells["audio"].get("path")
            yield origin, layout, cells

    def list_paths() -> Iterator[str]:
        return (str(cells.get("audio")) for _, _, cells in rows(Source(source.config)))

    cutter = Cutter(source, str(path), duration_cuts, list_paths)
    untranscribed: list[str] = []
    for origin, layout, cells in rows(source):
        written, text = cells.get("audio"), cells.get("text")
        if "split" in cells and not (as_name(cells["split"]) or as_name(text)):
            untranscribed.append(origin)
        elif not written or not isinstance(written, str):
            source.reject(origin, 'it has no "audio" path. Add one, or set data.columns.')
        elif not isinstance(text, str) and type(text) is not int:
            source.reject(origin, 'it has no "text" as a string. Add one, or set data.columns.')
        else:
            try:
                where = cutter.cut(
                    source.locate_recording(written, path), written, cells, layout, origin
                )
            except ValueError as error:
                source.reject(origin, str(error))
                continue
            name, speaker = as_name(cells.get("id")), as_name(cells.get("speaker"))
            seconds = as_seconds(cells.get("duration"))
            kind = kind_labelled_by(cells.get("labelled_by"))
            split = as_name(cells.get("split"))
            yield kind(name, where, str(text), speaker, seconds, origin, split=split)
    cutter.note()
    if untranscribed:
        source.note(
            f"{len(untranscribed):,} rows have neither a text nor a split, and are left out: "
            f"{shortlist(untranscribed, 3)}."
        )


def choose_columns(names: Iterable[str], source: Source, path: Path) -> Layout:
    found = find_columns(names, source)
    for role in ("audio", "text"):
        if len(found[role]) > 1:
            source.note(
                f"{path}: the {role} is taken from {found[role][0]}, and not from "
                f"{' or '.join(found[role][1:])}. data.columns chooses."
            )
    return {role: candidates[0] for role, candidates in found.items() if candidates}


def kind_labelled_by(value: Any) -> type[Utterance]:
    return ModelLabelled if value == "model" else Utterance


def as_name(value: Any) -> str:
    return "" if value is None or value != value else str(value).strip()
