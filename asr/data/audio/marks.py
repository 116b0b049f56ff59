"""64-bit hashes by which audio is known again under another name.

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
_EIGHTHS = (1, 3, 5, 7)  # Where in a recording its blocks are read.
_FEWEST_VALUES = 48  # In a block of sound. One of digital silence has fewer in any format.
_ALL_VALUES = bytes(range(256))
_WHOLE_BLOCK = 2**20
_ID3V1_BYTES = 128
_EXCERPTS, _EXCERPT_SAMPLES = 3, 256


def recording_mark(source: str, kind: str, place: str) -> int | None:
    """The mark of the file, member or cell that an `Audio` names. None if it cannot be read."""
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
    """The mark that a file with these bytes has."""
    return _mark(len(content), lambda count, at: content[at : at + count])


def mark_of_name(name: str) -> int:
    """A stand-in for audio whose bytes are not at hand."""
    return _as_number(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8))


def samples_mark(where: Audio) -> int:
    """A mark of the decoded span, which other tags and a lossless conversion leave alone.

    It is 0 where the span is silent, or is not stored without loss.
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
    places = [start + (end - start) * number // 8 for number in _EIGHTHS]
    blocks = [read(min(_BLOCK, end - at), at) for at in places]
    hashed = hashlib.blake2b((end - start).to_bytes(8, "little") + b"".join(blocks), digest_size=8)
    # Deleting a block's values from all 256 is the quickest way to count them.
    counts = [256 - len(_ALL_VALUES.translate(None, block)) for block in blocks]
    if sorted(counts)[-2] <= _FEWEST_VALUES:
        for at in range(start, end, _WHOLE_BLOCK):
            hashed.update(read(min(_WHOLE_BLOCK, end - at), at))
    return _as_number(hashed)


def _without_tags(size: int, read: Callable[[int, int], bytes]) -> tuple[int, int]:
    """Where an MP3's audio starts and ends. Music players rewrite the ID3 tags around it."""
    head = read(min(10, size), 0)
    if not head.startswith((b"ID3", b"\xff")) or size < _ID3V1_BYTES:
        return 0, size
    end = size - _ID3V1_BYTES if read(3, size - _ID3V1_BYTES) == b"TAG" else size
    stated = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    return min(10 + stated, end) if head.startswith(b"ID3") else 0, end


def _as_number(hashed: hashlib.blake2b) -> int:
    return int.from_bytes(hashed.digest(), "little")
