"""Read text files as people save them, and write so that a crash leaves the old or the new."""

import codecs
import contextlib
import errno
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from asr.support.errors import InputError, RunError

MAX_LINE_CHARACTERS = 2**24
# Real manifests unpack to 5-50 times their size; a file made to exhaust memory, to 1,000 times.
MAX_GZIP_RATIO = 500
_GZIP_ALLOWANCE = 2**24
_CHUNK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff\x00]")


def read_lines(path: Path, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Each line with its number, counted from 1, without its ending."""
    number, rest = 1, ""
    for chunk in read_chunks(path):
        *lines, rest = (rest + chunk).split("\n")
        if len(lines[0] if lines else rest) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Put one entry on each line."
            )
        for line in lines:
            if keep_blank or (line and not line.isspace()):
                yield number, line
            number += 1
    if rest and (keep_blank or not rest.isspace()):
        yield number, rest


def read_text(path: Path) -> str:
    return "".join(read_chunks(path))


def read_chunks(path: Path) -> Iterator[str]:
    """The text in pieces, whatever its compression, Unicode encoding and line endings."""
    try:
        with path.open("rb") as raw:
            packed = raw.peek(2)[:2] == b"\x1f\x8b"
            stream = gzip.GzipFile(fileobj=raw) if packed else raw
            encoding = _encoding(stream.peek(64)[:64])
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            text = io.TextIOWrapper(stream, encoding, errors)
            size, line = 0, 1
            while chunk := text.read(_CHUNK):
                size += len(chunk)
                if packed and size > _GZIP_ALLOWANCE + MAX_GZIP_RATIO * raw.tell():
                    raise InputError(
                        f"{path} unpacks to over {MAX_GZIP_RATIO} times its size, the limit. "
                        "If it is a real list, unpack it with gunzip first."
                    )
                _check_decoded(chunk, path, line)
                line += chunk.count("\n")
                # Files joined with cat have a mark where each part began.
                yield chunk.replace("\ufeff", "")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # UTF-16 without a mark has a zero in every second byte of its ASCII characters.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) == 0:
        return "utf-16-be" if even else "utf-16-le"
    return "utf-8"


def _check_decoded(chunk: str, path: Path, first_line: int) -> None:
    if (chunk.isascii() and "\0" not in chunk) or not (bad := _UNDECODED.search(chunk)):
        return
    line = first_line + chunk.count("\n", 0, bad.start())
    # The legacy encodings cannot be told apart, and a wrong guess would train on wrong letters.
    raise InputError(
        f"{path}, line {line}: the byte 0x{ord(bad[0]) & 0xFF:02X} is not UTF-8 text. "
        "Save the file in the UTF-8 encoding (or convert it with iconv)."
    )


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON. Copy it again.") from None


def as_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON and a newline, with null for a number that is not finite."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False, indent=indent) + "\n"


def as_bytes(content: str | bytes | memoryview) -> bytes | memoryview:
    """UTF-8. A byte of a file's name that is no text becomes an escape, which JSON reads back."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(as_bytes(content))
            flush_to_disk(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_output(path: Path, content: str | bytes) -> None:
    """Write a file that the user asked for, and any folder that it needs."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must stay.
            path.write_bytes(as_bytes(content))
        else:
            write_atomically(path, content)


def refuse_to_replace(paths: Iterable[Path], overwrite: bool) -> None:
    if not overwrite and (taken := [path for path in paths if path.is_file()]):
        raise InputError(f"{taken[0]} exists. Pass --overwrite to replace it.")


@contextlib.contextmanager
def writing(
    path: Path, reassurance: str = "", advice: str = "Choose a place that you can write to."
) -> Iterator[None]:
    """Turn a full disk or a wrong place into a message."""
    try:
        yield
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(f"{message} Free some disk space. {reassurance}".strip()) from None
        raise InputError(f"{message} {advice}") from None


def flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def bundled(name: str) -> Path:
    """The `configs` or `datasets` folder: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parents[1]
    installed = package / "bundled" / name
    return (
        installed if (installed.parent / "datasets" / "an4.py").exists() else package.parent / name
    )
