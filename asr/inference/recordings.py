"""The recordings that a user hands to a trained model: files, folders and arrays."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray
from torch import Tensor

from asr.data import audio
from asr.data.utterance import Audio
from asr.support.errors import InputError

Recording = str | os.PathLike[str] | ndarray | Tensor

_MAX_CHANNELS = 32
_BLOCK = 2**18


def find_files(names: Iterable[str]) -> list[tuple[str, Path]]:
    """Each file, and each one of audio below a folder, with a relative name for its outputs."""
    found = []
    for name in names:
        path = Path(name)
        inside = sorted(path.rglob("[!.]*")) if os.path.isdir(name) else []  # noqa: PTH112
        below = [file for file in inside if file.suffix.lower() in audio.SUFFIXES]
        # What is missing or holds no audio is reported in its turn, so the rest is still done.
        alone = [(name, Path(path.name or "recording"))]
        found += [(str(file), file.relative_to(path)) for file in below] or alone
    return found


@contextlib.contextmanager
def open_recording(recording: Recording, rate: int) -> Iterator[tuple[Iterator[ndarray], int]]:
    """Blocks of mono float32 samples, and their rate. `rate` is that of an array."""
    if isinstance(recording, str | os.PathLike):
        if os.path.isdir(recording):  # noqa: PTH112
            suffixes = " ".join(sorted(audio.SUFFIXES))
            raise InputError(f"{recording} is a folder that holds no audio ({suffixes}).")
        if not os.path.exists(recording):  # noqa: PTH110
            raise InputError(f"{recording} does not exist. Check the path.")
        with audio.stream(Audio(os.fspath(recording))) as opened:
            yield opened
    else:
        samples = _as_mono(recording)
        yield (samples[at : at + _BLOCK] for at in range(0, len(samples), _BLOCK)), rate


def _as_mono(recording: ndarray | Tensor) -> ndarray:
    samples = np.asarray(recording.detach().cpu() if isinstance(recording, Tensor) else recording)
    shape = list(samples.shape)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / np.float32(-float(np.iinfo(samples.dtype).min))
    if samples.ndim == 2 and 0 < min(shape) <= _MAX_CHANNELS and samples.dtype.kind == "f":
        samples = audio.mix_channels(samples if shape[1] < shape[0] else samples.T, "an array")
    if samples.ndim != 1 or samples.dtype.kind != "f" or not len(samples):
        raise InputError(
            f"The samples are {samples.dtype} of shape {shape}. Give floats, int16 or int32 as "
            "[samples], [samples, channels] or [channels, samples]."
        )
    if not np.isfinite(samples).all():
        raise InputError("The samples hold NaN or infinity. Check what made them.")
    return samples.astype(np.float32, copy=False)
