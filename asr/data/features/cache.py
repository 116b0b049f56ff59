"""Compute features once, and memory-map them.

features.bin   float32 [frames, bins], utterance after utterance, each at every speed
offsets.npy    each utterance's first frame; one without frames is unreadable or too long
filled.npz     while the cache is filled: how much of it is safely on the disk
"""

import contextlib
import functools
import hashlib
import io
import os
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy import ndarray

from asr.data import audio
from asr.data.cache import cached
from asr.data.corpus.corpus import Corpus
from asr.data.features.augment import change_speed
from asr.data.features.frontend import Frontend
from asr.data.hashing import digest
from asr.data.utterance import Utterance
from asr.support.files import file_state, write_atomically
from asr.support.log import log
from asr.support.parallel import parallel_map

VERSION = 1

_SAVE_SECONDS = 10


class FeatureCache:
    def __init__(self, folder: Path, num_speeds: int) -> None:
        self.folder, self.num_speeds = folder, num_speeds
        self._offsets = np.load(folder / "offsets.npy")
        path = folder / "features.bin"
        values = np.memmap(path, np.float32, "r") if self._offsets[-1] else np.empty((0, 1))
        self._rows = np.asarray(values).reshape(self._offsets[-1], -1 if len(values) else 1)

    def get(self, position: int, speed_index: int) -> ndarray | None:
        """Return the features [frames, bins], or None if the audio could not be read."""
        entry = position * self.num_speeds + speed_index
        rows = self._rows[self._offsets[entry] : self._offsets[entry + 1]]
        return rows if len(rows) else None

    def failed(self) -> list[int]:
        return (np.diff(self._offsets)[:: self.num_speeds] == 0).nonzero()[0].tolist()

    def __reduce__(self) -> tuple[type["FeatureCache"], tuple[Path, int]]:
        return FeatureCache, (self.folder, self.num_speeds)


def open_feature_cache(
    corpus: Corpus, frontend: Frontend, speeds: Sequence[float], cache: Path, longest: float
) -> FeatureCache:
    """Open the cache, building it if needed. Utterances over `longest` seconds get no frames."""
    sources = hashlib.sha256()
    for utterance in corpus:
        sources.update(ascii(utterance.audio).encode())

    @functools.cache
    def audio_state() -> str:
        states = hashlib.sha256()
        for utterance in corpus:
            states.update(ascii(file_state(utterance.audio.source)).encode())
        return states.hexdigest()

    def is_readable_now(position: int) -> bool:
        if (corpus[position].seconds or 0) > longest:
            return False
        try:
            audio.decode(corpus[position].audio)
        except audio.AudioError:
            return False
        return True

    def compute(utterance: Utterance) -> list[ndarray]:
        if (utterance.seconds or 0) > longest:
            return [np.empty(0)] * len(speeds)
        try:
            samples = audio.load(utterance.audio, frontend.sample_rate)
        except audio.AudioError:  # The loader tries the audio again for its batch.
            return [np.empty(0)] * len(speeds)
        with torch.no_grad():
            return [frontend.to_cache(change_speed(samples, speed)).T.numpy() for speed in speeds]

    def count_reusable(offsets: list[int]) -> int:
        """Count an unfinished cache's utterances before the first failure that reads now."""
        sizes = np.diff(offsets)[:: len(speeds)]
        failed = (sizes == 0).nonzero()[0].tolist()
        return next(filter(is_readable_now, failed), len(sizes))

    def build(folder: Path) -> None:
        with (folder / "features.bin").open("ab") as file:
            filling, total = _CacheWriter(folder, file, audio_state()), len(corpus)
            done = count_reusable(filling.offsets)
            filling.keep(done * len(speeds))
            ready = f", of which {done:,} are there already" if done else ""
            log.info(f"Caching the features of {total:,} utterances in {cache}{ready}.")
            rest = (corpus[position] for position in range(done, total))
            for variants in parallel_map(compute, rest, total - done, "Computing features"):
                filling.add(variants)
            filling.note()
            size = file.seek(0, os.SEEK_END)
        np.save(folder / "offsets.npy", filling.offsets)
        (folder / "state").write_text(f"{VERSION} {audio_state()} {size}", encoding="ascii")
        (folder / "filled.npz").unlink()

    def is_current(folder: Path) -> bool:
        size = (folder / "features.bin").stat().st_size
        if (folder / "state").read_text(encoding="ascii") != f"{VERSION} {audio_state()} {size}":
            return False
        # A read may have failed for a reason that left no mark on the file.
        failed = FeatureCache(folder, len(speeds)).failed()
        return not any(map(is_readable_now, failed))

    name = digest(
        VERSION, sources.hexdigest(), frontend.cache_key, frontend.sample_rate, list(speeds)
    )
    load = functools.partial(FeatureCache, num_speeds=len(speeds))
    return cached(cache / "features" / name, is_current, build, load, continues=True)


class _CacheWriter:
    """Append to a cache's files, and record every few seconds how much is safely on disk."""

    def __init__(self, folder: Path, file: BinaryIO, state: str) -> None:
        self._progress_path, self._file, self._state = folder / "filled.npz", file, state
        self._saved_at = time.monotonic()
        self.offsets, self._ends = [0], [0]  # In frames, and in bytes.
        unreadable = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with contextlib.suppress(*unreadable), np.load(self._progress_path) as noted:
            if noted["state"] == state and noted["ends"][-1] <= file.seek(0, os.SEEK_END):
                self.offsets, self._ends = noted["offsets"].tolist(), noted["ends"].tolist()

    def keep(self, entries: int) -> None:
        del self.offsets[entries + 1 :], self._ends[entries + 1 :]
        self.note()
        self._file.truncate(self._ends[-1])

    def add(self, variants: list[ndarray]) -> None:
        for rows in variants:
            self._file.write(rows.tobytes())
            self.offsets.append(self.offsets[-1] + len(rows))
            self._ends.append(self._ends[-1] + rows.nbytes)
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.note()

    def note(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        content = io.BytesIO()
        np.savez(content, state=self._state, offsets=self.offsets, ends=self._ends)
        write_atomically(self._progress_path, content.getbuffer())
        self._saved_at = time.monotonic()
