"""The index of one subset of a corpus: built once, then memory-mapped by every process.

records.bin   the utterances, each as its fields parted by NUL, which no field can hold
offsets.npy   where each record starts, and where the last one ends
seconds.npy   each utterance's length; NaN if its audio is unusable
flags.npy     whether its id was made from a file name that others share
keys.npy      a hash of its id
identities.npy  a hash that stays the same when the list is reordered, or the corpus moved
speakers.npy  a hash of its speaker, or 0
shards.npy    a hash of the archive that holds its audio, or 0
labelled.npy  whether a model wrote its text
index.json    the version, what it was built from, the alphabet and the findings
"""

import itertools
import json
import mmap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asr.data.utterance import Audio, ModelLabelled, Utterance
from asr.support.errors import Finding

VERSION = 3


def key_of(identifier: str) -> int:
    return zlib.crc32(identifier.encode(errors="replace"))


def pack_record(utterance: Utterance) -> bytes:
    identifier, (source, offset, duration, channel, kind, place), text, speaker, _, origin = (
        utterance
    )
    return (
        f"{identifier}\0{source}\0{offset}\0{duration}\0{channel}\0{kind}\0{place}\0"
        f"{text}\0{speaker}\0{origin}"
    ).encode(errors="surrogatepass")


def unpack_record(record: bytes, seconds: float | None = None) -> Utterance:
    fields: list[Any] = record.decode(errors="surrogatepass").split("\0")
    identifier, source, offset, duration, channel, kind, place, text, speaker, origin = fields
    duration = None if duration == "None" else float(duration)
    channel = None if channel == "None" else int(channel)
    audio = Audio(source, float(offset), duration, channel, kind, place)
    return Utterance(identifier, audio, text, speaker, seconds, origin)


class Records:
    """The utterances of an index folder, as their reader gave them."""

    def __init__(self, folder: Path) -> None:
        self.offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        with (folder / "records.bin").open("rb") as file:
            self._bytes = (
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.offsets[-1] else b""
            )
        if len(self._bytes) != self.offsets[-1]:
            raise ValueError(f"{folder} is damaged")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, position: int) -> Utterance:
        return unpack_record(self._bytes[self.offsets[position] : self.offsets[position + 1]])

    def __iter__(self) -> Iterator[Utterance]:
        return (self[position] for position in range(len(self)))

    def files(self) -> Iterator[bytes]:
        """Each utterance's audio file, or nothing for a command; faster than unpacking them."""
        for first in range(0, len(self), 10_000):
            offsets = self.offsets[first : first + 10_001].tolist()
            for start, end in itertools.pairwise(offsets):
                fields = self._bytes[start:end].split(b"\0", 6)
                yield b"" if fields[5] == b"command" else fields[1]


class Index(Records):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder
        self.seconds, self._flags, self.keys, self.speakers, self.shards = (
            np.load(folder / f"{name}.npy", mmap_mode="r")
            for name in ("seconds", "flags", "keys", "speakers", "shards")
        )
        self.identities = np.load(folder / "identities.npy", mmap_mode="r")
        self.model_labelled = np.load(folder / "labelled.npy", mmap_mode="r")
        self.meta = json.loads((folder / "index.json").read_bytes())
        self.characters: dict[str, int] = self.meta["characters"]
        self.findings = [Finding(*fields) for fields in self.meta["findings"]]

    def __getitem__(self, position: int) -> Utterance:
        utterance = super().__getitem__(position)
        if self.model_labelled[position]:
            utterance = ModelLabelled(*utterance)
        suffix = f"-{position + 1}" if self._flags[position] else ""
        return utterance._replace(id=utterance.id + suffix, seconds=float(self.seconds[position]))

    def __reduce__(self) -> tuple[type["Index"], tuple[Path]]:
        return Index, (self.folder,)
