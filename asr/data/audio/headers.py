"""Read the sizes that audio files state, to detect truncated files."""

import math
import re
from typing import IO

# A program that writes to a pipe cannot seek back to its header, so it states this size or more.
UNKNOWN_SIZE = 0x7FFF0000
_MOST_PADDING = 4096  # Bytes after the samples.
_OGG_PAGE, _END_OF_STREAM = b"OggS\0", 4


def stated_size(header: bytes) -> int:
    """Return the size that a WAV or SPHERE header states. libsndfile reads less without error."""
    if data := _data_chunk(header):
        start, size = data
        return 0 if size >= UNKNOWN_SIZE else start + size
    fields = sphere_fields(header)
    if fields and "embedded" not in fields.get("sample_coding", ""):
        keys = ("sample_count", "channel_count", "sample_n_bytes")
        return 1024 + math.prod(int(fields.get(key, 0)) for key in keys)
    return 0


def unfinished_size_offset(header: bytes, file: IO[bytes], file_size: int) -> int | None:
    """Return the offset of a WAV size field that a stopped recorder left too small, or None."""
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
    """Return the offset of a WAV file's samples, and their stated size."""
    offset = 12
    while header.startswith(b"RIFF") and header[8:12] == b"WAVE" and offset + 8 <= len(header):
        size = int.from_bytes(header[offset + 4 : offset + 8], "little")
        if header[offset : offset + 4] == b"data":
            return offset + 8, size
        offset += 8 + size + size % 2
    return None


def ogg_tail(file: IO[bytes], size: int) -> bytes:
    """Read enough of the file's end to hold its last two pages, each of 64 kB at most."""
    file.seek(max(size - 2**17, 0))
    return file.read()


def ends_inside_a_page(tail: bytes) -> bool:
    """Return True if the last page is truncated. Ogg states no total length, only each page's."""
    page = tail[tail.rfind(_OGG_PAGE) :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def has_pages_after_end_of_stream(header: bytes, tail: bytes) -> bool:
    """Return True if more Ogg pages follow the page that ends the first stream.

    Some phones mark several last pages as the end, and files that were joined are several streams.
    """
    last = tail.rfind(_OGG_PAGE)
    before = tail.rfind(_OGG_PAGE, 0, last)
    is_other_stream = tail[last + 14 : last + 18] != header[14:18]
    return is_other_stream or (before >= 0 and bool(tail[before + 5] & _END_OF_STREAM))


def sphere_fields(header: bytes) -> dict[str, str]:
    if not header.startswith(b"NIST_1A"):
        return {}
    lines = header.partition(b"end_head")[0].decode("latin-1").splitlines()
    return {row[0]: row[2] for row in map(str.split, lines) if len(row) == 3}
