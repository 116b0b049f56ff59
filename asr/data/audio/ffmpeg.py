"""Decode what libsndfile cannot with FFmpeg's libraries: M4A, WebM and shorten in SPHERE."""

import contextlib
import io
import math
import re
from collections.abc import Generator, Iterator
from typing import IO, Any

import numpy as np
import soundfile
from numpy import ndarray

from asr.support.imports import import_extra

# Allow only formats that hold their own audio: a playlist could name any other file or address.
_FORMATS = "mov,matroska,aac,nistsphere,shn,asf,amr,wv,wav,mp3,ogg,flac"
_SIGNATURES = (
    b"ftyp",
    b"\x1aE\xdf\xa3",
    b"NIST_1A",
    b"ajkg",
    b"0&\xb2u",
    b"#!AMR",
    b"wvpk",
    b"ID3",
    b"OggS",
)
_MU_LAW_TYPE, _LINEAR_TYPE = 0b0100_1_1000, 0b0100_1_0101  # A shorten header's sample types.
# A decoder needs some packets before the first sample that is wanted.
_PREROLL_SECONDS = 0.5
_ESTIMATE_SECONDS = 1  # Packets also hold an encoder's padding.
_MOST_KEPT_FRAMES = 2**22


def open_with_ffmpeg(
    file: IO[bytes], name: str, sphere: dict[str, str], limit_seconds: float
) -> Any:
    """Return a decoder. Raise ValueError for non-audio, and InputError if the extra is missing."""
    start = file.read(16)
    file.seek(0)
    is_aac = start[:1] == b"\xff" and start[1:2] in (b"\xf1", b"\xf9")
    if not (is_aac or start[8:12] == b"WAVE" or any(mark in start for mark in _SIGNATURES)):
        raise ValueError("it is in no known audio format, or its header is damaged")
    av = import_extra("av", "ffmpeg", f"Reading {name}")
    if sphere.get("sample_coding", "").startswith(("ulaw,", "mu-law,")):
        return _open_shortened_mu_law(av, file.read(), sphere)
    return FFmpegDecoder(av, file, sphere, limit_seconds)


class FFmpegDecoder:
    """Past `limit_seconds`, `frames` may be any number that is over that limit too."""

    def __init__(
        self, av: Any, file: IO[bytes], sphere: dict[str, str], limit_seconds: float = math.inf
    ) -> None:
        self._av, self._file, self._position = av, file, 0
        with self._opened() as (container, stream):
            codec = stream.codec_context
            self.samplerate, self.channels = codec.sample_rate, codec.layout.nb_channels
            # The other containers only estimate their length and their times.
            self._is_exact = not sphere and bool(stream.duration) and "mov" in container.format.name
            if self._is_exact:
                self.frames = round(stream.duration * stream.time_base * self.samplerate)
        self._held = np.empty((0, self.channels), np.float32)  # Decoded, and not yet read.
        self._blocks = self._decoded_from(0)
        self._whole: ndarray | None = None
        if sphere:
            self.frames = int(sphere.get("sample_count", 0))
        elif not self._is_exact:
            self.frames = self._estimate_frames() if limit_seconds < math.inf else 0
            if self.frames <= (limit_seconds + _ESTIMATE_SECONDS) * self.samplerate:
                self._count_frames(limit_seconds * self.samplerate)

    def seek(self, frames: int) -> None:
        self._blocks.close()
        self._position, self._held = frames, self._held[:0]
        self._blocks = self._decoded_from(frames)

    def read(self, frames: int, dtype: str, always_2d: bool) -> ndarray:
        frames = max(min(frames, self.frames - self._position), 0)
        blocks, count = [self._held], len(self._held)
        while count < frames and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            count += len(block)
        joined = np.concatenate(blocks) if len(blocks) > 1 else self._held
        self._held = joined[frames:]
        self._position += min(frames, count)
        return joined[:frames]

    def close(self) -> None:
        self._blocks.close()

    def _estimate_frames(self) -> int:
        """Add up the packets' lengths, which is many times faster than decoding them."""
        with self._opened() as (container, stream):
            ticks = sum(packet.duration or 0 for packet in container.demux(stream))
            return round(ticks * stream.time_base * self.samplerate)

    def _count_frames(self, limit: float) -> None:
        """Count by decoding. Keep a short recording's samples; a long one is decoded again."""
        self.frames, kept = 0, [self._held]
        for block in self._blocks:
            self.frames += len(block)
            if self.frames <= _MOST_KEPT_FRAMES:
                kept.append(block)
            if self.frames > limit:
                break
        self._whole = np.concatenate(kept) if self.frames <= _MOST_KEPT_FRAMES else None
        self.seek(0)

    def _decoded_from(self, start: int) -> Generator[ndarray, None, None]:
        if self._whole is not None:
            yield self._whole[start:]
            return
        with self._opened() as (container, stream):
            to_float, origin = self._av.AudioResampler("flt"), stream.start_time or 0
            position: int | None = 0
            if self._is_exact and (earlier := start / self.samplerate - _PREROLL_SECONDS) > 0:
                container.seek(origin + int(earlier / stream.time_base), stream=stream)
                position = None
            for frame in container.decode(stream):
                if position is None:
                    position = round((frame.pts - origin) * stream.time_base * self.samplerate)
                frame.pts = None
                for converted in to_float.resample(frame):
                    samples = converted.to_ndarray().reshape(-1, self.channels)
                    if position + len(samples) > start:
                        yield samples[max(start - position, 0) :]
                    position += len(samples)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        """Yield the container and its first audio stream."""
        self._file.seek(0)
        options = {"format_whitelist": _FORMATS}
        try:
            with self._av.open(self._file, "r", options=options) as container:
                if not container.streams.audio:
                    raise ValueError("it has no audio track")
                yield container, container.streams.audio[0]
        except self._av.FFmpegError as error:
            raise ValueError(f"FFmpeg says: {error.strerror}") from None


def _open_shortened_mu_law(av: Any, content: bytes, sphere: dict[str, str]) -> soundfile.SoundFile:
    """Decode shortened mu-law, as in telephone corpora. FFmpeg decodes only linear shorten.

    Shorten codes each mu-law byte's rank by loudness (-128 to 127) as it would a linear sample. So
    the stream is relabelled as 16-bit, and the ranks that come out are mapped back to bytes.
    """
    size = content.find(b"ajkg")
    header, stream = content[:size], bytearray(content[size:])
    start = int.from_bytes(stream[5:7], "big")  # Its first 9 bits are the sample type.
    if start >> 7 != _MU_LAW_TYPE:
        raise ValueError("this kind of shortened mu-law needs converting with sph2pipe")
    stream[5:7] = (_LINEAR_TYPE << 7 | start % 2**7).to_bytes(2, "big")
    linear = re.sub(rb"-s\d+ (u|mu-)law,\S+", b"-s26 pcm,embedded-shorten-v2.00", header)
    relabelled = io.BytesIO(linear.ljust(size)[:size] + stream)
    with contextlib.closing(FFmpegDecoder(av, relabelled, sphere)) as decoder:
        ranks = np.rint(decoder.read(decoder.frames, "float32", True) * 2**15).astype(int)
    codes = np.where(ranks >= 0, 255 - ranks, ranks + 128).astype(np.uint8)
    # Blocks with a bit shift use other ranks. They are rare, and the checksum exposes them.
    if "sample_checksum" in sphere and int(codes.sum()) % 2**16 != int(sphere["sample_checksum"]):
        raise ValueError("its samples do not match its checksum; try converting with sph2pipe")
    raw, rate = io.BytesIO(codes.tobytes()), int(sphere["sample_rate"])
    return soundfile.SoundFile(raw, "r", rate, codes.shape[1], "ULAW", format="RAW")
