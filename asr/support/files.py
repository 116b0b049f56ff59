"""Read text files as people save them, and write so that a crash leaves the old or the new."""

import contextlib
import errno
import gzip
import hashlib
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from asr.support.errors import InputError, RunError

Content = str | bytes | memoryview

MAX_LINE_CHARACTERS = 2**24
MAX_TEXT_CHARACTERS = 2**28  # The limit for a file that is read whole.
# Real manifests unpack to 5-50 times their size; a file made to exhaust memory, to 1,000 times.
MAX_GZIP_RATIO = 500
_GZIP_ALLOWANCE = 2**24
_UNDECODED = re.compile("[\udc80-\udcff\x00]")


def read_lines(path: Path, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each line's number, counted from 1, and its text without the line ending."""
    for number, line in _decoded_lines(path):
        line = line.removesuffix("\n")
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Put one entry on each line."
            )
        if keep_blank or line.strip():
            yield number, line


def read_text(path: Path, limit: int = MAX_TEXT_CHARACTERS) -> str:
    """Read a whole file of at most `limit` characters."""
    lines, size = [], 0
    for _, line in _decoded_lines(path):
        if (size := size + len(line)) > limit:
            raise InputError(
                f"{path} is longer than the limit of {limit:,} characters. Check that it is the "
                "file that you mean, or split it."
            )
        lines.append(line)
    return "".join(lines)


def _decoded_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield lines in any Unicode encoding, gzipped or not. An overlong line comes in pieces."""
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape")
            lines, size = iter(lambda: text.readline(2 * MAX_LINE_CHARACTERS), ""), 0
            for number, line in enumerate(lines, 1):
                size += len(line)
                if stream is not raw and size > _GZIP_ALLOWANCE + MAX_GZIP_RATIO * raw.tell():
                    raise InputError(
                        f"{path} unpacks to over {MAX_GZIP_RATIO} times its size, the limit. "
                        "If it is a real list, unpack it with gunzip first."
                    )
                # Legacy encodings cannot be told apart, and a wrong guess trains on wrong letters.
                if (not line.isascii() or "\0" in line) and (bad := _UNDECODED.search(line)):
                    raise InputError(
                        f"{path}, line {number}: the byte 0x{ord(bad[0]) & 0xFF:02X} is not UTF-8 "
                        "text. Save the file in the UTF-8 encoding (or convert it with iconv)."
                    )
                # Files joined with cat have a byte order mark where each part began.
                yield number, line.replace("\ufeff", "")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON. Copy it again.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} is nested too deeply, or has too long a number. Check it."
        ) from None


def check_version(version: int, newest: int, origin: object) -> None:
    if version > newest:
        raise InputError(
            f"{origin} has format version {version}, and this release reads up to {newest}. "
            "Upgrade asr-trainer."
        )


@contextlib.contextmanager
def stored_json(path: Path, newest_version: int) -> Iterator[dict[str, Any]]:
    """Read a versioned file, and report it as damaged if the block cannot use a key or value."""
    try:
        stored = read_json(path)
        check_version(stored["version"], newest_version, path)
        yield stored
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Copy it again.") from None


def as_json(value: Any, indent: int | None = None) -> str:
    """Format strict JSON and a newline, with null for a number that is not finite."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False, indent=indent) + "\n"


def as_bytes(content: Content) -> bytes | memoryview:
    """Encode as UTF-8. A file name's undecodable byte becomes an escape that JSON reads back."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomically(path: Path, content: Content | Iterator[Content]) -> None:
    with replacing(path) as file:
        file.writelines(_parts(content))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_output(path: Path, content: Content | Iterator[Content]) -> None:
    """Write a file that the user asked for, and any folder that it needs."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must stay.
            with path.open("wb") as file:
                file.writelines(_parts(content))
        else:
            write_atomically(path, content)


def _parts(content: Content | Iterator[Content]) -> Iterator[bytes | memoryview]:
    return map(as_bytes, content if isinstance(content, Iterator) else [content])


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def writing(
    path: Path, reassurance: str = "", advice: str = "Choose a place that you can write to."
) -> Iterator[None]:
    """Turn a full disk or an unwritable path into a message."""
    try:
        yield
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(f"{message} Free some disk space. {reassurance}".strip()) from None
        raise InputError(f"{message} {advice}") from None


def writing_temporary_file() -> contextlib.AbstractContextManager[None]:
    """Turn a full or unwritable temporary folder into a message."""
    advice = "Set TMPDIR to a folder that you can write to."
    return writing(Path(tempfile.gettempdir()), advice, advice)


def flush_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_state(path: str) -> list[int]:
    """Return numbers that change whenever the file does, or none if the file is missing."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def bundled(name: str) -> Path:
    """Locate `configs` or `datasets`: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parents[1]
    is_wheel = (package / "bundled/datasets/an4.py").exists()
    return package / "bundled" / name if is_wheel else package.parent / name


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))
