"""Read WAV or raw samples from a pipe as soon as they arrive."""

import contextlib
import fcntl
import io
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import soundfile
from numpy import ndarray

from asr.data.audio.headers import UNKNOWN_SIZE
from asr.data.audio.resampling import check_rate
from asr.support.errors import InputError
from asr.support.log import log

# The keys are a WAV header's format tag and bits per sample.
_SUBTYPES = {
    **{(1, 8): "PCM_U8", (1, 16): "PCM_16", (1, 24): "PCM_24", (1, 32): "PCM_32"},
    **{(3, 32): "FLOAT", (3, 64): "DOUBLE", (6, 8): "ALAW", (7, 8): "ULAW"},
}
_EXTENSIBLE = 0xFFFE
_CONTAINERS = (b"fLaC", b"OggS", b"ID3", b"FORM", b"NIST", b".snd", b"\x1aE\xdf\xa3", b"RIFX")
_ADVICE = "Pipe it through: ffmpeg -i - -f wav -"
_PIPE_BYTES = 2**20  # A recorder drops audio if its pipe fills while the model makes a slow pass.


class _Layout(NamedTuple):
    sample_rate: int
    channels: int = 1
    subtype: str = "PCM_16"
    frame_bytes: int = 2
    total_bytes: float = math.inf


def read_pipe(pipe: io.BufferedIOBase, raw_rate: int) -> tuple[Iterator[ndarray], int]:
    """Return blocks of [samples, channels] and their rate. Headerless input is 16-bit mono."""
    with contextlib.suppress(AttributeError, OSError):  # It is no pipe, or this is not Linux.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    start = pipe.read(12)
    if not start:
        raise InputError("Standard input is empty. Pipe WAV or raw samples into it.")
    if start[:4] in (b"RIFF", b"RF64") and start[8:] == b"WAVE":
        layout, start = _read_header(pipe), b""
    elif is_container(start):
        raise InputError(f"Standard input is neither WAV nor raw samples. {_ADVICE}")
    else:
        layout = _Layout(raw_rate)
    check_rate(layout.sample_rate, "The sample rate of standard input")
    return _blocks(pipe, layout, start), layout.sample_rate


def is_container(start: bytes) -> bool:
    """Return True if these first bytes are those of an audio file, and not raw samples."""
    return start.startswith(_CONTAINERS) or start[4:8] == b"ftyp" or start[8:12] == b"WAVE"


def _read_header(pipe: io.BufferedIOBase) -> _Layout:
    """Parse the WAV header. libsndfile needs the bytes already read, and stops at a size of 0."""
    format_chunk = b""
    try:
        while (chunk := struct.unpack("<4sI", pipe.read(8)))[0] != b"data":
            content = pipe.read(chunk[1] + chunk[1] % 2)
            format_chunk = content if chunk[0] == b"fmt " else format_chunk
        tag, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", format_chunk)
        (tag,) = struct.unpack_from("<H", format_chunk, 24) if tag == _EXTENSIBLE else (tag,)
    except struct.error:
        raise InputError("Standard input ends in its WAV header. Check what writes it.") from None
    if (tag, bits) not in _SUBTYPES or not (channels and rate):
        raise InputError(f"Standard input is WAV of a kind that cannot be streamed. {_ADVICE}")
    size = chunk[1] if 0 < chunk[1] < UNKNOWN_SIZE else math.inf
    return _Layout(rate, channels, _SUBTYPES[tag, bits], channels * bits // 8, size)


def _blocks(pipe: io.BufferedIOBase, layout: _Layout, held: bytes) -> Iterator[ndarray]:
    remaining = layout.total_bytes
    while True:
        if end := len(held) // layout.frame_bytes * layout.frame_bytes:
            with soundfile.SoundFile(
                io.BytesIO(held[:end]), "r", *layout[:3], endian="LITTLE", format="RAW"
            ) as block:
                yield block.read(dtype="float32", always_2d=True)
        if not (remaining and (arrived := pipe.read1(int(min(remaining, _PIPE_BYTES))))):
            break
        held, remaining = held[end:] + arrived, remaining - len(arrived)
    if 0 < remaining < math.inf:
        log.warning("Standard input ended before all the samples that its WAV header states.")
    elif not remaining and len(pipe.read(2**16)) == 2**16:
        log.warning(f"Standard input goes on past the size that its WAV header states. {_ADVICE}")
