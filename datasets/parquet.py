"""Hugging Face Parquet files with embedded audio."""

from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.audio.parquet import open_parquet
from asr.data.readers.columns import as_name, as_seconds, choose_columns, kind_labelled_by
from asr.support.errors import InputError


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    files = [path for path in source.walk(source.root) if path.suffix == ".parquet"]
    for path in source.named_for(name, [source.root] if source.root.is_file() else files):
        yield from _read_file(source, path)


def _read_file(source: Source, path: Path) -> Iterator[Utterance]:
    source.depends_on(path)
    with open_parquet(str(path)) as file:
        names = file.schema_arrow.names
        layout = choose_columns(names, source, path)
        columns = list(
            map(layout.get, ["audio", "text", "id", "speaker", "duration", "labelled_by"])
        )
        audio, text, identifier, speaker, duration, labelled_by = columns
        if not audio or not text:
            raise InputError(
                f"{path} has the columns {', '.join(names)}. Say in data.columns which "
                "hold the audio and the text."
            )
        wanted = [name for name in columns if name]
        number = 0
        for group in range(file.num_row_groups):
            rows = file.read_row_group(group, wanted, use_threads=False).to_pylist()
            for index, row in enumerate(rows):
                number += 1
                origin, cell = f"{path}, row {number}", row[audio]
                if not isinstance(cell, dict):
                    cell = {"bytes" if isinstance(cell, bytes) else "path": cell}
                if row[text] is None or not (cell.get("bytes") or cell.get("path")):
                    source.reject(origin, "its audio or its text is missing. Remove the row.")
                    continue
                where = Audio(str(path), kind="parquet", place=f"{group}:{index}:{audio}")
                if not cell.get("bytes"):
                    where = Audio(source.locate(cell["path"], path))
                name = as_name(row.get(identifier)) or Path(cell.get("path") or "").stem
                seconds = as_seconds(row.get(duration))
                kind = kind_labelled_by(row.get(labelled_by))
                yield kind(name, where, str(row[text]), as_name(row.get(speaker)), seconds, origin)


Preprocessor, Dataset = protocol_classes(read_split)
