"""Decode audio of any supported format into mono samples."""

import contextlib
import errno
import io
import math
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np
import soundfile
from numpy import ndarray

from asr.data.audio.ffmpeg import open_with_ffmpeg
from asr.data.audio.headers import (
    ends_inside_a_page,
    has_pages_after_end_of_stream,
    ogg_tail,
    sphere_fields,
    stated_size,
    unfinished_size_offset,
)
from asr.data.audio.mixing import Mixer, to_mono
from asr.data.audio.parquet import read_cell
from asr.data.audio.resampling import check_rate, resample
from asr.data.utterance import Audio
from asr.support.errors import InputError

SUFFIXES = frozenset(
    ".wav .flac .mp3 .ogg .oga .opus .sph .wv1 .wv2 .m4a .mp4 .aac .webm .aif .aiff .aifc "  # noqa: SIM905
    ".au .caf .w64 .wv .wma .amr .m4b .3gp .mka .mkv .mov".split()
)
# Segment times are rounded, and MP3 headers overstate by a frame or two.
TOLERANCE_SECONDS = 0.1
OVERSHOOT_SECONDS = 0.5  # How far a segment may end past its recording, as in Kaldi.
RETRY_SECONDS = (0.1, 0.5)  # How long to wait before each retry of absent audio.
_MP3_LEAD_SECONDS = 1
_LOSSLESS_SUBTYPES = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_SYSTEM_ERROR = 2  # libsndfile's code for a failure of the operating system.


class AudioError(InputError):
    """The audio cannot be used. `kind` names the defect.

    `is_absent` means that the storage did not deliver the bytes, and may do so later.
    """

    def __init__(
        self, message: str, kind: str = "unreadable audio", is_absent: bool = False
    ) -> None:
        super().__init__(message)
        self.kind, self.is_absent = kind, is_absent


class AudioDecoder(Protocol):
    """Every decoder offers this part of soundfile's interface."""

    samplerate: int
    channels: int
    frames: int

    def seek(self, frames: int) -> object: ...
    def read(self, frames: int, dtype: str, always_2d: bool) -> ndarray: ...
    def close(self) -> None: ...


class _SoundFile(soundfile.SoundFile):
    """Start MP3 decoding early after a seek, because a frame borrows bits from earlier frames."""

    def seekable(self) -> bool:
        return False  # Otherwise soundfile would end each read with a seek.

    def seek(self, frames: int) -> None:
        lead = min(frames, _MP3_LEAD_SECONDS * self.samplerate) if self.format == "MP3" else 0
        super().seek(frames - lead)
        self.read(lead, dtype="float32")


class Extent(NamedTuple):
    seconds: float
    rate: int
    is_whole: bool  # True if the span covers the whole recording.
    channels: int


def load(audio: Audio, sample_rate: int, content: bytes | None = None) -> ndarray:
    """Return mono float32 samples at `sample_rate`. `content` is the encoded audio, if at hand."""
    samples, rate = decode(audio, content)
    return resample(samples, rate, sample_rate)


def decode(audio: Audio, content: bytes | None = None) -> tuple[ndarray, int]:
    """Return mono float32 samples and the recording's own rate. Only the segment is decoded."""
    with _opened(audio, content) as decoder:
        start, count = _span(audio, decoder)
        if start:
            decoder.seek(start)
        samples, rate = decoder.read(count, dtype="float32", always_2d=True), decoder.samplerate
    _check_complete(audio, len(samples), count, rate)
    return to_mono(_chosen_channels(audio, samples), audio.source), rate


@contextlib.contextmanager
def stream(
    audio: Audio, content: bytes | None = None, block_seconds: float = 10
) -> Iterator[tuple[Iterator[ndarray], int]]:
    """Yield an iterator over blocks of `decode`'s samples, and their rate, for any length."""
    with _opened(audio, content) as decoder:
        (start, total), rate = _span(audio, decoder), decoder.samplerate
        if start:
            decoder.seek(start)

        def blocks() -> Iterator[ndarray]:
            size, count, mixer = round(block_seconds * rate), 0, Mixer(audio.source)
            while count < total:
                block = decoder.read(min(size, total - count), dtype="float32", always_2d=True)
                if not len(block):
                    break
                count += len(block)
                yield mixer.feed(_chosen_channels(audio, block))
            _check_complete(audio, count, total, rate)
            yield mixer.finish()

        yield blocks(), rate


def excerpts(audio: Audio, count: int, length: int) -> tuple[int, list[ndarray]]:
    """Return the span's length in samples, and `count` evenly spaced, channel-averaged excerpts.

    A command's output and lossy audio give no excerpts, because seeking in them is slow.
    """
    if audio.kind == "command":
        return 0, []
    with _opened(audio) as decoder:
        (start, total), blocks = _span(audio, decoder), []
        is_lossless = getattr(decoder, "subtype", "").startswith(_LOSSLESS_SUBTYPES)
        for number in range(1, count + 1) if is_lossless else ():
            decoder.seek(start + (offset := total * number // (count + 1)))
            block = decoder.read(min(length, total - offset), dtype="float32", always_2d=True)
            blocks.append(_chosen_channels(audio, block).mean(1))
    return total, blocks


def _check_complete(audio: Audio, decoded: int, expected: int, rate: int) -> None:
    if decoded < expected - TOLERANCE_SECONDS * rate or not decoded:
        raise _truncated(audio, f"{decoded / rate:.2f} s of {expected / rate:.2f} s decode")


def _chosen_channels(audio: Audio, samples: ndarray) -> ndarray:
    chosen = samples if audio.channel is None else samples[:, audio.channel, None]
    if not np.isfinite(chosen).all():
        message = f"{audio.source} holds NaN or infinite samples. Export it again."
        raise AudioError(message, "non-finite audio")
    return chosen


def try_probe(audio: Audio) -> Extent | AudioError:
    try:
        return probe(audio)
    except AudioError as error:
        return error


def why_absent(audio: Audio) -> str | None:
    """Return the reason that the audio cannot be opened now, or None if it can."""
    return str(result) if isinstance(result := try_probe(audio), AudioError) else None


def probe(audio: Audio, content: bytes | None = None, limit_seconds: float = math.inf) -> Extent:
    """Read the length and sample rate from the header alone.

    Where the header has no exact length, it is measured, but only until it passes `limit_seconds`.
    """
    with _opened(audio, content, limit_seconds) as decoder:
        count, rate = _span(audio, decoder)[1], decoder.samplerate
        return Extent(count / rate, rate, count == decoder.frames, decoder.channels)


def _span(audio: Audio, decoder: AudioDecoder) -> tuple[int, int]:
    rate, name = decoder.samplerate, audio.source
    if decoder.frames <= 0:
        raise AudioError(f"{name} holds no samples. Replace it or remove its entry.", "empty audio")
    if (audio.channel or 0) >= decoder.channels:
        raise AudioError(
            f"{name} has no channel {audio.channel}, counting from 0. Correct it, or if its column "
            'means something else, set data.columns.channel to "".'
        )
    start = round(audio.offset_seconds * rate)
    available = decoder.frames - start
    count = available if audio.duration_seconds is None else round(audio.duration_seconds * rate)
    if audio.kind == "head":  # A duration in whole seconds may have been rounded down.
        is_whole_seconds = (audio.duration_seconds or 0) % 1 == 0
        if count > available - (1 if is_whole_seconds else TOLERANCE_SECONDS) * rate:
            count = available
    if start < 0 or min(count, available) <= 0 or count > available + OVERSHOOT_SECONDS * rate:
        raise AudioError(
            f"the segment {start / rate:.2f}-{(start + count) / rate:.2f} s lies outside {name}, "
            f"which lasts {decoder.frames / rate:.2f} s. Correct its times.",
            "bad segment",
        )
    return start, min(count, available)


@contextlib.contextmanager
def _opened(
    audio: Audio, content: bytes | None = None, limit_seconds: float = math.inf
) -> Iterator[AudioDecoder]:
    try:
        with (
            _open_bytes(audio) if content is None else io.BytesIO(content) as file,
            contextlib.closing(_decoder(audio, file, limit_seconds)) as decoder,
        ):
            _check_rate(audio, decoder.samplerate)
            yield decoder
    except FileNotFoundError:
        raise AudioError(
            f"{audio.source} does not exist. Correct the path, or set data.audio_root.",
            "missing audio",
            is_absent=True,
        ) from None
    except soundfile.LibsndfileError as error:
        if error.code == _SYSTEM_ERROR:
            raise _absent(audio, error.error_string.rstrip(".")) from None
        raise _truncated(audio, error.error_string.rstrip(".")) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        if getattr(error, "errno", None) not in (None, errno.EISDIR, errno.EINVAL):
            raise _absent(audio, str(reason)) from None
        raise AudioError(f"{audio.source} cannot be read: {reason}. Replace it.") from None


def _check_rate(audio: Audio, rate: int) -> None:
    try:
        check_rate(rate, f"The sample rate of {audio.source}")
    except InputError as error:
        raise AudioError(str(error)) from None


def _open_bytes(audio: Audio) -> IO[bytes]:
    if audio.kind == "command":
        process = subprocess.run(
            audio.source,
            shell=True,
            cwd=audio.place or None,
            capture_output=True,
            stdin=subprocess.DEVNULL,
        )
        if process.returncode:
            complaint = process.stderr.decode(errors="replace").strip()[-300:]
            message = f"the command `{audio.source}` failed: {complaint}. Correct it."
            raise AudioError(message, is_absent=True)
        return io.BytesIO(process.stdout)
    if audio.kind == "parquet":
        return io.BytesIO(read_cell(audio.source, audio.place))
    if audio.kind == "member":
        start, size = map(int, audio.place.split(":"))
        with Path(audio.source).open("rb", buffering=0) as archive:
            return io.BytesIO(os.pread(archive.fileno(), size, start))
    return Path(audio.source).open("rb", buffering=0)


def _decoder(audio: Audio, file: IO[bytes], limit_seconds: float) -> AudioDecoder:
    header = file.read(4096)
    size = file.seek(0, os.SEEK_END)
    tail = ogg_tail(file, size) if header.startswith(b"OggS") else b""
    if tail and ends_inside_a_page(tail):
        raise _truncated(audio, "its last Ogg page is incomplete")
    file.seek(0)
    if tail and has_pages_after_end_of_stream(header, tail):  # libsndfile would stop there.
        return open_with_ffmpeg(file, audio.source, {}, limit_seconds)
    if not header:
        raise AudioError(f"{audio.source} has 0 bytes. Fetch it again.", "empty audio")
    if audio.kind != "command" and (stated := stated_size(header)) > size + 1:
        raise _truncated(audio, f"it has {size:,} of its {stated:,} bytes")
    if (offset := unfinished_size_offset(header, file, size)) is not None:
        content = bytearray(file.read())
        content[offset : offset + 4] = min(size - offset - 4, 2**32 - 1).to_bytes(4, "little")
        content[4:8] = min(size - 8, 2**32 - 1).to_bytes(4, "little")
        return _SoundFile(io.BytesIO(content))
    try:
        # Given a path, libsndfile reads without calling back into Python.
        return _SoundFile(os.fsencode(audio.source) if audio.kind in ("file", "head") else file)
    except (soundfile.LibsndfileError, TypeError):
        file.seek(0)
        return open_with_ffmpeg(file, audio.source, sphere_fields(header), limit_seconds)


def _absent(audio: Audio, reason: str) -> AudioError:
    message = f"{audio.source} cannot be read: {reason}. Check its storage and your rights to it."
    return AudioError(message, is_absent=True)


def _truncated(audio: Audio, detail: str) -> AudioError:
    message = f"{audio.source} is cut short or damaged: {detail}. Fetch it again."
    return AudioError(message, "truncated audio")
