"""What audio files say of their own size, by which one that is cut short can be told."""

import math
import re
from typing import IO

# A program that writes to a pipe cannot go back, and states this or more.
UNKNOWN_SIZE = 0x7FFF0000
_MOST_PADDING = 4096  # Bytes after the samples.


def promised_size(header: bytes) -> int:
    """The size that a WAV or SPHERE header states. libsndfile reads a shorter file silently."""
    if data := _data_chunk(header):
        start, size = data
        return 0 if size >= UNKNOWN_SIZE else start + size
    fields = sphere_fields(header)
    if fields and "embedded" not in fields.get("sample_coding", ""):
        keys = ("sample_count", "channel_count", "sample_n_bytes")
        return 1024 + math.prod(int(fields.get(key, 0)) for key in keys)
    return 0


def unfinished_size_at(header: bytes, file: IO[bytes], file_size: int) -> int | None:
    """Where a WAV header states too small a size, as a recorder that was stopped leaves it."""
    if not (data := _data_chunk(header)):
        return None
    start, size = data
    end = start + size + size % 2
    if file_size - end <= (_MOST_PADDING if size else 0):
        return None
    file.seek(end)
    following = file.read(_MOST_PADDING)
    file.seek(0)
    is_chunk = re.match(rb"[A-Za-z_][\w ]{3}", following) and (
        int.from_bytes(following[4:8], "little") <= file_size - end
    )
    is_padding = size > 0 and not any(following)
    return None if is_chunk or is_padding or following.startswith((b"ID3", b"RIFF")) else start - 4


def _data_chunk(header: bytes) -> tuple[int, int] | None:
    """Where a WAV file's samples start, and their stated size."""
    at = 12
    while header.startswith(b"RIFF") and header[8:12] == b"WAVE" and at + 8 <= len(header):
        size = int.from_bytes(header[at + 4 : at + 8], "little")
        if header[at : at + 4] == b"data":
            return at + 8, size
        at += 8 + size + size % 2
    return None


def ends_inside_a_page(file: IO[bytes], size: int) -> bool:
    """Ogg states no total length, but each page, of 64 kB at most, states its own."""
    file.seek(max(size - 2**16, 0))
    tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def sphere_fields(header: bytes) -> dict[str, str]:
    if not header.startswith(b"NIST_1A"):
        return {}
    rows = [
        line.split() for line in header.partition(b"end_head")[0].decode("latin-1").splitlines()
    ]
    return {row[0]: row[2] for row in rows if len(row) == 3}
