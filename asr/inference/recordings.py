"""Open a user's recordings, given as files, folders or arrays, and the texts beside them."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np
from numpy import ndarray
from torch import Tensor

from asr.data import audio
from asr.data.audio.mixing import to_mono
from asr.data.audio.piped import read_pipe
from asr.data.audio.resampling import check_rate
from asr.data.readers.annotations.audacity import has_labels, read_labels
from asr.data.readers.annotations.subtitles import read_subtitles
from asr.data.readers.walking import files_below
from asr.data.utterance import Audio
from asr.support.errors import InputError
from asr.support.files import read_text

Recording = str | os.PathLike[str] | ndarray | Tensor

_MAX_CHANNELS = 32
_BLOCK_SIZE = 2**18
_LONGEST_TEXT = 2**24  # Characters, which is some 300 hours of speech.
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_TEXT_SUFFIXES, _SUBTITLE_SUFFIXES = (".txt", ".lab"), (".vtt", ".srt")


def find_files(names: Iterable[str]) -> list[tuple[str, Path]]:
    """List each file, and each audio file below a folder, with a relative name for its outputs."""
    files = []
    for name in names:
        path = Path(name)
        inside = map(Path, files_below(name)) if os.path.isdir(name) else ()  # noqa: PTH112
        below = [file for file in inside if file.suffix.lower() in audio.SUFFIXES]
        # A missing file or an empty folder is reported in its turn, so the rest is still done.
        alone = [(name, Path(path.name or "recording"))]
        files += [(str(file), file.relative_to(path)) for file in below] or alone
    return files


def check_is_file(recording: str | os.PathLike[str]) -> None:
    if os.path.isdir(recording):  # noqa: PTH112
        suffixes = " ".join(sorted(audio.SUFFIXES))
        raise InputError(f"{recording} is a folder that holds no audio ({suffixes}).")
    if not os.path.exists(recording):  # noqa: PTH110
        raise InputError(f"{recording} does not exist. Check the path.")


def texts_beside(recording: str) -> list[Path]:
    """Return the text files that are named after a recording, the preferred one first."""
    suffixes = [form for end in _TEXT_SUFFIXES + _SUBTITLE_SUFFIXES for form in (end, end.upper())]
    paths = [Path(recording).with_suffix(suffix) for suffix in suffixes if Path(recording).name]
    return [path for path in paths if path.is_file()]


def text_beside(recording: str) -> Path:
    if not (paths := texts_beside(recording)):
        usual = Path(recording).with_suffix(_TEXT_SUFFIXES[0])
        raise InputError(f"{recording} has no text. Write it in {usual}, or give --text.")
    return paths[0]


def read_known_text(path: Path) -> str:
    """Read a text. Ignore the times of subtitles and labels, since they are seldom exact."""
    if has_labels(path):
        return "\n".join(label.text for label in read_labels(path).annotations)
    if path.suffix.lower() in _SUBTITLE_SUFFIXES:
        return "\n".join(cue.text for cue in read_subtitles(path).annotations)
    return read_text(path, _LONGEST_TEXT)


@contextlib.contextmanager
def open_recording(
    recording: Recording | Audio, rate: int, content: bytes | None = None
) -> Iterator[tuple[Iterator[ndarray], int]]:
    """Yield blocks of mono float32 samples, and their rate. `rate` applies only to an array."""
    if isinstance(recording, str | os.PathLike):
        check_is_file(recording)
        recording = Audio(os.fspath(recording))
    if isinstance(recording, Audio):
        with audio.stream(recording, content) as opened:
            yield opened
    else:
        check_rate(rate, "sample_rate")
        samples = _as_floats(recording, may_be_empty=False)
        is_channels_first = samples.shape[1] >= len(samples) and np.ndim(recording) == 2
        samples = to_mono(samples.T if is_channels_first else samples, "an array")
        yield (samples[at : at + _BLOCK_SIZE] for at in range(0, len(samples), _BLOCK_SIZE)), rate


@contextlib.contextmanager
def open_live(name: str, raw_rate: int) -> Iterator[tuple[Iterator[ndarray], int]]:
    """Yield blocks of samples for a stream, and their rate. `-` is standard input."""
    if name != "-":
        with open_recording(name, raw_rate) as opened:
            yield opened
    elif sys.stdin.isatty():
        raise InputError("Standard input is a terminal. Pipe audio into it, as from `arecord`.")
    else:
        yield read_pipe(cast(io.BufferedIOBase, sys.stdin.buffer), raw_rate)


def as_piece(piece: ndarray | Tensor) -> ndarray:
    """Convert a stream's piece to [samples, channels]. It may have very few samples, or none."""
    samples = _as_floats(piece, may_be_empty=True)
    return samples.T if samples.shape[1] > _MAX_CHANNELS else samples


def _as_floats(given: ndarray | Tensor, may_be_empty: bool) -> ndarray:
    """Check and convert to finite float32 with two axes. A single axis becomes [samples, 1]."""
    if isinstance(given, bytes | bytearray):
        raise InputError('The samples are bytes. Give numpy.frombuffer(them, "<i2"), if 16-bit.')
    samples = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / np.float32(-float(np.iinfo(samples.dtype).min))
    shape = list(samples.shape)
    is_shaped = len(shape) == 1 or (len(shape) == 2 and min(shape) <= _MAX_CHANNELS)
    if not is_shaped or samples.dtype.kind != "f" or not (samples.size or may_be_empty):
        raise InputError(
            f"The samples are {samples.dtype} of shape {shape}. Give floats, int16 or int32 as "
            "[samples], [samples, channels] or [channels, samples]."
        )
    if not np.isfinite(samples).all():
        raise InputError("The samples hold NaN or infinity. Check what made them.")
    if samples.dtype.itemsize > 4:
        samples = samples.clip(-_LARGEST_FLOAT32, _LARGEST_FLOAT32)
    samples = samples.astype(np.float32, copy=False)
    return samples if samples.ndim == 2 else samples[:, None]
