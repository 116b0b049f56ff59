"""Compute marks: 64-bit hashes that recognise the same audio under another name.

Runs and lists of exclusions store them, so they must stay the same in every release.
"""

import hashlib
import os
from collections.abc import Callable

import numpy as np

from asr.data import audio
from asr.data.audio.parquet import read_cell
from asr.data.utterance import Audio
from asr.support.errors import InputError

_BLOCK = 512  # Bytes.
_EIGHTHS = (1, 3, 5, 7)  # The hashed blocks start at these eighths of a recording.
_FEWEST_VALUES = 48  # A block of digital silence has fewer distinct bytes, in any format.
_ALL_VALUES = bytes(range(256))
_WHOLE_BLOCK = 2**20
_ID3V1_BYTES = 128
_EXCERPTS, _EXCERPT_SAMPLES = 3, 256


def recording_mark(source: str, kind: str, place: str) -> int | None:
    """Hash the file, member or cell that an `Audio` names. Return None if it cannot be read."""
    if kind == "command":
        return mark_of_name(f"{source} {place}")
    try:
        if kind == "parquet":
            return mark_of_content(read_cell(source, place))
        descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe must not block.
        try:
            start, size = map(int, place.split(":")) if place else (0, os.fstat(descriptor).st_size)
            return _mark(size, lambda count, at: os.pread(descriptor, count, start + at))
        finally:
            os.close(descriptor)
    except (OSError, ValueError, InputError):
        return None


def mark_of_content(content: bytes) -> int:
    return _mark(len(content), lambda count, at: content[at : at + count])


def mark_of_name(name: str) -> int:
    """Hash a name, as a stand-in for audio whose bytes are not available."""
    return _as_number(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8))


def samples_mark(where: Audio) -> int:
    """Hash the decoded span, so that new tags or a lossless conversion keep the mark.

    Return 0 if the span is silent or is stored in a lossy format.
    """
    try:
        length, excerpts = audio.excerpts(where, _EXCERPTS, _EXCERPT_SAMPLES)
    except InputError:
        return 0
    levels = [np.rint(excerpt.clip(-1, 1) * 2**15).astype("<i4") for excerpt in excerpts]
    if sum(len(np.unique(excerpt)) > 4 for excerpt in levels) < 2:
        return 0
    content = length.to_bytes(8, "little") + b"".join(excerpt.tobytes() for excerpt in levels)
    return _as_number(hashlib.blake2b(content, digest_size=8))


def _mark(size: int, read: Callable[[int, int], bytes]) -> int:
    """Hash the size and four blocks, or every byte if those blocks hold too little sound."""
    start, end = _without_tags(size, read)
    offsets = [start + (end - start) * number // 8 for number in _EIGHTHS]
    blocks = [read(min(_BLOCK, end - offset), offset) for offset in offsets]
    hashed = hashlib.blake2b((end - start).to_bytes(8, "little") + b"".join(blocks), digest_size=8)
    # Deleting a block's values from all 256 is the quickest way to count them.
    counts = [256 - len(_ALL_VALUES.translate(None, block)) for block in blocks]
    if sorted(counts)[-2] <= _FEWEST_VALUES:
        for offset in range(start, end, _WHOLE_BLOCK):
            hashed.update(read(min(_WHOLE_BLOCK, end - offset), offset))
    return _as_number(hashed)


def _without_tags(size: int, read: Callable[[int, int], bytes]) -> tuple[int, int]:
    """Return the byte range of an MP3's audio. Music players rewrite the ID3 tags around it."""
    head = read(min(10, size), 0)
    if not head.startswith((b"ID3", b"\xff")) or size < _ID3V1_BYTES:
        return 0, size
    end = size - _ID3V1_BYTES if read(3, size - _ID3V1_BYTES) == b"TAG" else size
    stated = sum(byte << 7 * index for index, byte in enumerate(reversed(head[6:])))
    return min(10 + stated, end) if head.startswith(b"ID3") else 0, end


def _as_number(hashed: hashlib.blake2b) -> int:
    return int.from_bytes(hashed.digest(), "little")
