"""Read the transcripts that another recogniser has written, for `asr.compare`."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from asr.config import DataConfig
from asr.data.audio import SUFFIXES
from asr.data.readers.source import Source
from asr.data.readers.tables import MissingHeader, read_rows
from asr.support.errors import InputError, shortlist
from asr.support.files import read_lines, read_text

# NeMo keeps the reference in `text`, so that comes last.
_TEXT_KEYS = "hypothesis", "pred_text", "prediction", "transcription", "transcript", "text"
_NAME_KEYS = "id", "utt_id", "audio", "audio_filepath", "path", "file", "file_name"
_TRN = re.compile(r"(.*)\(([^\s()]+)\)\s*")

_Entry = tuple[str, str, str]  # Its origin, its utterance's name and its text.


def read_transcripts(path: Path, ids: Collection[str]) -> dict[str, str]:
    """Return the text for each of these ids. An entry names its id, or a file of that name."""
    texts: dict[str, str] = {}
    strays = []
    for origin, name, text in _entries(path):
        if (known := next((form for form in _forms_of(name) if form in ids), None)) is None:
            strays.append(name)
        elif known in texts:
            raise InputError(f"{origin}: {known} has a transcript already. Keep one of them.")
        else:
            texts[known] = " ".join(text.split())
    if missing := [name for name in ids if name not in texts]:
        others = f" It has {shortlist(strays)}, which the evaluation lacks." if strays else ""
        raise InputError(
            f"{path} has no transcript for {shortlist(missing)}.{others} Give each utterance one "
            "under its id, also where it is empty."
        )
    if not any(texts.values()):
        raise InputError(f"{path} has ids, but no text. Put each transcript beside its id.")
    return texts


def _forms_of(name: str) -> list[str]:
    file = PureWindowsPath(name)  # It knows both kinds of slash.
    stem = file.stem if file.suffix.lower() in SUFFIXES else file.name
    return [name, stem, name.partition("-")[2]]  # sclite's ids start with the speaker.


def _entries(path: Path) -> Iterator[_Entry]:
    if path.is_dir():
        for file in sorted(path.rglob("*.txt")):
            yield str(file), file.stem, read_text(file)
        return
    source = Source(DataConfig(dataset="table", data_path=str(path)))
    try:
        rows = read_rows(source, path, _text_column)
    except MissingHeader:
        yield from (_plain_entry(f"{path}, line {n}", line, path) for n, line in read_lines(path))
        return
    for origin, row in rows:
        name, text = (_first_value(row, keys) for keys in (_NAME_KEYS, _TEXT_KEYS))
        if not isinstance(name, str | int) or not isinstance(text, str):
            raise InputError(f"{origin}: it needs an `id` or an `audio` file, and a `text`.")
        yield origin, str(name), text
    if source.findings:
        raise InputError(str(source.findings[0]))


def _text_column(cells: list[str]) -> str | None:
    columns = {cell.lower(): cell for cell in cells}
    return _first_value(columns, _TEXT_KEYS) if _first_value(columns, _NAME_KEYS) else None


def _first_value(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    lowered = {str(key).lower(): value for key, value in row.items()}
    return next((lowered[key] for key in keys if key in lowered), None)


def _plain_entry(origin: str, line: str, path: Path) -> _Entry:
    """Read `text (id)` in sclite's `.trn` file, and otherwise Kaldi's `id text`."""
    if path.suffix.lower() == ".trn" and (match := _TRN.fullmatch(line)):
        return origin, match[2], match[1]
    name, *text = line.strip().split("\t" if "\t" in line.strip() else None, 1)
    return origin, name, "".join(text)
