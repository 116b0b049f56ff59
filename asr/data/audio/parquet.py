"""Read audio that is embedded in Parquet files."""

import contextlib
import functools
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from asr.support.errors import InputError
from asr.support.files import file_state
from asr.support.imports import import_extra


@contextlib.contextmanager
def open_parquet(path: str) -> Iterator[Any]:
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        # Arrow's own threads do not survive the fork of a loader worker, so none are used.
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is no whole Parquet file ({error}). Fetch it again.") from None


def read_cell(path: str, place: str) -> bytes:
    """Read the bytes of the cell at `place`, which is "group:row:column"."""
    group, row, column = place.split(":", 2)
    Path(path).open("rb").close()  # A failure of the storage is no fault of the file.
    return _content(_recent_column(path, int(group), column, tuple(file_state(path)))[int(row)])


class RowGroups:
    """Keep the row groups that a rank will need again, since a group can only be read whole."""

    def __init__(self) -> None:
        self._columns: dict[tuple[int, str, str, str], Any] = {}

    def read_cell(self, shard: int, path: str, place: str) -> bytes:
        """Read a cell's bytes. `shard` is the row group's number in the corpus's index."""
        group, row, column = place.split(":", 2)
        if (key := (shard, path, group, column)) not in self._columns:
            self._columns[key] = _read_column(path, int(group), column)
        return _content(self._columns[key][int(row)])

    def keep_only(self, shards: Container[int]) -> None:
        self._columns = {key: column for key, column in self._columns.items() if key[0] in shards}


@functools.lru_cache(maxsize=4)
def _recent_column(path: str, group: int, column: str, _state: tuple[int, ...]) -> Any:
    return _read_column(path, group, column)


def _read_column(path: str, group: int, column: str) -> Any:
    with open_parquet(path) as file:
        return file.read_row_group(group, [column], use_threads=False).column(0)


def _content(cell: Any) -> bytes:
    value = cell.as_py()
    return value["bytes"] if isinstance(value, dict) else value
