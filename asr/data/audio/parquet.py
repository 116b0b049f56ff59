"""Audio that is embedded in Parquet files."""

import contextlib
import functools
from collections.abc import Iterator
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
    """`place` is "group:row:column"."""
    group, row, column = place.split(":", 2)
    Path(path).open("rb").close()  # A failure of the storage is no fault of the file.
    cell = _read_column(path, int(group), column, tuple(file_state(path)))[int(row)].as_py()
    return cell["bytes"] if isinstance(cell, dict) else cell


# A row group can only be read whole. A batch stays within one.
@functools.lru_cache(maxsize=4)
def _read_column(path: str, group: int, column: str, _state: tuple[int, ...]) -> Any:
    with open_parquet(path) as file:
        return file.read_row_group(group, [column], use_threads=False).column(0)
