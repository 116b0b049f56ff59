"""Read a dataset that Hugging Face's `save_to_disk` wrote: Arrow files with embedded audio."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.readers.columns import EmbeddedRows
from asr.support.errors import InputError
from asr.support.files import read_json
from asr.support.imports import import_extra


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    for path in _files_of(source, name):
        source.depends_on(path)
        arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
        try:
            with arrow.memory_map(str(path)) as file:
                yield from _read_file(source, path, arrow, file.read_buffer())
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"{path} is no whole Arrow file ({error}). Copy it again.") from None


def _files_of(source: Source, name: str) -> list[Path]:
    """Return the files that a split's `state.json` lists. Other Arrow files there are caches."""
    if source.root.is_file():
        return source.named_for(name, [source.root])
    states = [path for path in source.walk(source.root) if path.name == "state.json"]
    files = []
    for state in source.named_for(name, states):
        source.depends_on(state)
        try:
            files += [state.with_name(file["filename"]) for file in read_json(state)["_data_files"]]
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{state} lists no _data_files. Save the dataset again.") from None
    return files


def _read_file(source: Source, path: Path, arrow: Any, mapped: Any) -> Iterator[Utterance]:
    with arrow.ipc.open_stream(mapped) as stream:
        reader = EmbeddedRows(source, path, stream.schema.names)
        for batch in stream:
            cells = batch.column(reader.layout["audio"])
            if arrow.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0:
                cells = cells.field("bytes")
            rows = batch.select(reader.columns).to_pylist()
            for row, byte_range in zip(rows, _byte_ranges(cells, arrow, mapped)):
                where = Audio(str(path), kind="member", place=byte_range) if byte_range else None
                if utterance := reader.utterance(row, where):
                    yield utterance


def _byte_ranges(cells: Any, arrow: Any, mapped: Any) -> list[str]:
    """Return each cell's `start:size` in the file, or "" if its bytes are not stored verbatim.

    Arrow reads a mapped file without copying, so a buffer's address gives its offset in the file.
    """
    offset_type = {arrow.binary(): np.int32, arrow.large_binary(): np.int64}.get(cells.type)
    offsets, content = cells.buffers()[1:] if offset_type else (None, None)
    if not (offsets and content and 0 <= content.address - mapped.address < mapped.size):
        return [""] * len(cells)
    bounds = np.frombuffer(offsets, offset_type)[cells.offset :][: len(cells) + 1].tolist()
    first = content.address - mapped.address
    return [f"{first + start}:{end - start}" for start, end in itertools.pairwise(bounds)]


Preprocessor, Dataset = protocol_classes(read_split)
