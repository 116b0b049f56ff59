"""Decode what libsndfile cannot with FFmpeg's libraries: M4A, WebM and shorten in SPHERE."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import soundfile
from numpy import ndarray

from asr.support.imports import import_extra

# Only formats that hold their own audio: a playlist could name any other file or address.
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
)
_MU_LAW_TYPE, _LINEAR_TYPE = 0b0100_1_1000, 0b0100_1_0101  # In a shorten stream's header.
# A decoder needs some packets before the first sample that is wanted.
_PREROLL_SECONDS = 0.5


def open_with_ffmpeg(file: IO[bytes], name: str, sphere: dict[str, str]) -> Any:
    """Raise ValueError if this is no audio, and InputError if it needs the missing extra."""
    start = file.read(16)
    file.seek(0)
    is_aac = start[:1] == b"\xff" and start[1:2] in (b"\xf1", b"\xf9")
    if not (is_aac or start[8:12] == b"WAVE" or any(mark in start for mark in _SIGNATURES)):
        raise ValueError("it is in no known audio format, or its header is damaged")
    av = import_extra("av", "ffmpeg", f"Reading {name}")
    if sphere.get("sample_coding", "").startswith(("ulaw,", "mu-law,")):
        return _shortened_mu_law(av, file.read(), sphere)
    return FFmpegDecoder(av, file, sphere)


class FFmpegDecoder:
    def __init__(self, av: Any, file: IO[bytes], sphere: dict[str, str]) -> None:
        self._av, self._start = av, 0
        self._seekable = not sphere
        with self._explained():
            self._container = av.open(file, "r", options={"format_whitelist": _FORMATS})
            if not self._container.streams.audio:
                raise ValueError("it has no audio track")
            self._stream = stream = self._container.streams.audio[0]
            self.samplerate, self.channels = stream.rate, stream.layout.nb_channels
        self._whole: ndarray | None = None
        if sphere:
            self.frames = int(sphere.get("sample_count", 0))
        elif stream.duration and "mov" in self._container.format.name:
            self.frames = round(stream.duration * stream.time_base * self.samplerate)
        else:  # The other containers only estimate their length.
            self._whole = self._decode(0, 2**62)
            self.frames = len(self._whole)

    def seek(self, frames: int) -> None:
        self._start = frames

    def read(self, frames: int, dtype: str, always_2d: bool) -> ndarray:
        start, frames = self._start, min(frames, self.frames - self._start)
        if frames <= 0:
            return np.empty((0, self.channels), np.float32)
        samples = (
            self._decode(start, frames) if self._whole is None else self._whole[start:][:frames]
        )
        self._start += len(samples)
        return samples

    def close(self) -> None:
        self._container.close()

    def _decode(self, start: int, count: int) -> ndarray:
        stream, pieces = self._stream, [np.empty((0, self.channels), np.float32)]
        to_float = self._av.AudioResampler("flt")
        position: int | None = 0
        with self._explained():
            if self._seekable and (earlier := start / self.samplerate - _PREROLL_SECONDS) > 0:
                origin = stream.start_time or 0
                self._container.seek(origin + int(earlier / stream.time_base), stream=stream)
                position = None
            for frame in self._container.decode(stream):
                if position is None:
                    position = round((frame.pts - origin) * stream.time_base * self.samplerate)
                frame.pts = None
                for converted in to_float.resample(frame):
                    samples = converted.to_ndarray().reshape(-1, self.channels)
                    pieces.append(samples[max(start - position, 0) :])
                    position += len(samples)
                if position >= start + count:
                    break
        return np.concatenate(pieces)[:count]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise ValueError(f"FFmpeg says: {error.strerror}") from None


def _shortened_mu_law(av: Any, content: bytes, sphere: dict[str, str]) -> soundfile.SoundFile:
    """FFmpeg decodes shorten only for linear samples, and telephone corpora come in mu-law.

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
