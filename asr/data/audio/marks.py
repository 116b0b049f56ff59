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
_WHOLE_BLOCK = 2**20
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

    It is 0 where the span is silent, or cannot be decoded quickly.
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
    blocks = [read(min(_BLOCK, size - at), at) for at in (size * n // 8 for n in _EIGHTHS)]
    hashed = hashlib.blake2b(size.to_bytes(8, "little") + b"".join(blocks), digest_size=8)
    with_sound = (block for block in blocks if len(set(block)) > _FEWEST_VALUES)
    if not (next(with_sound, None) and next(with_sound, None)):
        for at in range(0, size, _WHOLE_BLOCK):
            hashed.update(read(min(_WHOLE_BLOCK, size - at), at))
    return _as_number(hashed)


def _as_number(hashed: hashlib.blake2b) -> int:
    return int.from_bytes(hashed.digest(), "little")
