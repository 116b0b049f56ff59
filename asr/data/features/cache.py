"""Features computed once and memory-mapped.

features.bin   float32 [frames, bins], utterance after utterance, each at every speed
offsets.npy    the frame at which each starts; one without frames could not be read
"""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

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
from asr.support.files import file_state
from asr.support.log import log
from asr.support.parallel import parallel_map

VERSION = 1


class FeatureCache:
    def __init__(self, folder: Path, num_speeds: int) -> None:
        self.folder, self.num_speeds = folder, num_speeds
        self._offsets = np.load(folder / "offsets.npy")
        path = folder / "features.bin"
        values = np.memmap(path, np.float32, "r") if self._offsets[-1] else np.empty((0, 1))
        self._rows = np.asarray(values).reshape(self._offsets[-1], -1 if len(values) else 1)

    def get(self, position: int, speed_index: int) -> ndarray | None:
        """[frames, bins], or None if the audio could not be read."""
        entry = position * self.num_speeds + speed_index
        rows = self._rows[self._offsets[entry] : self._offsets[entry + 1]]
        return rows if len(rows) else None

    def failed(self) -> list[int]:
        return (np.diff(self._offsets)[:: self.num_speeds] == 0).nonzero()[0].tolist()

    def __reduce__(self) -> tuple[type["FeatureCache"], tuple[Path, int]]:
        return FeatureCache, (self.folder, self.num_speeds)


def open_feature_cache(
    corpus: Corpus, frontend: Frontend, speeds: Sequence[float], cache: Path
) -> FeatureCache:
    sources = hashlib.sha256()
    for utterance in corpus:
        sources.update(ascii(utterance.audio).encode())

    @functools.cache
    def audio_state() -> str:
        states = hashlib.sha256()
        for utterance in corpus:
            states.update(ascii(file_state(utterance.audio.source)).encode())
        return states.hexdigest()

    def compute(utterance: Utterance) -> list[ndarray]:
        try:
            samples = audio.load(utterance.audio, frontend.sample_rate)
        except audio.AudioError:  # Its batch reads it again.
            return [np.empty(0)] * len(speeds)
        with torch.no_grad():
            return [frontend.to_cache(change_speed(samples, speed)).T.numpy() for speed in speeds]

    def build(folder: Path) -> None:
        log.info(f"Caching the features of {len(corpus):,} utterances in {cache}.")
        offsets, state = [0], audio_state()
        with (folder / "features.bin").open("wb") as file:
            for variants in parallel_map(compute, corpus, len(corpus), "Computing features"):
                for rows in variants:
                    file.write(rows.tobytes())
                    offsets.append(offsets[-1] + len(rows))
            size = file.tell()
        np.save(folder / "offsets.npy", offsets)
        (folder / "state").write_text(f"{VERSION} {state} {size}", encoding="ascii")

    def is_current(folder: Path) -> bool:
        size = (folder / "features.bin").stat().st_size
        if (folder / "state").read_text(encoding="ascii") != f"{VERSION} {audio_state()} {size}":
            return False
        # A read may have failed for a reason that left no mark on the file.
        failed = FeatureCache(folder, len(speeds)).failed()
        return not any(_decodes(corpus[position]) for position in failed)

    name = digest(
        VERSION, sources.hexdigest(), frontend.cache_key, frontend.sample_rate, list(speeds)
    )
    return cached(
        cache / "features" / name, is_current, build, lambda f: FeatureCache(f, len(speeds))
    )


def _decodes(utterance: Utterance) -> bool:
    try:
        audio.decode(utterance.audio)
    except audio.AudioError:
        return False
    return True
