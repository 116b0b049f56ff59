"""Read Hugging Face Parquet files with embedded audio."""

from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.audio.parquet import open_parquet
from asr.data.readers.columns import EmbeddedRows


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    files = [path for path in source.walk(source.root) if path.suffix == ".parquet"]
    for path in source.named_for(name, [source.root] if source.root.is_file() else files):
        yield from _read_file(source, path)


def _read_file(source: Source, path: Path) -> Iterator[Utterance]:
    source.depends_on(path)
    with open_parquet(str(path)) as file:
        reader = EmbeddedRows(source, path, file.schema_arrow.names)
        for group in range(file.num_row_groups):
            rows = file.read_row_group(group, reader.columns, use_threads=False).to_pylist()
            for index, row in enumerate(rows):
                place = f"{group}:{index}:{reader.layout['audio']}"
                where = Audio(str(path), kind="parquet", place=place)
                if utterance := reader.utterance(row, where):
                    yield utterance


Preprocessor, Dataset = protocol_classes(read_split)
