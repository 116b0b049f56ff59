"""Read the index of one subset of a corpus. It is built once, and every process memory-maps it.

records.bin   the utterances, each as its fields parted by NUL, which no field can hold
offsets.npy   where each record starts, and where the last one ends
seconds.npy   each utterance's length; NaN if its audio is unusable
flags.npy     whether its id was made from a file name that others share
keys.npy      a hash of its id
names.npy     a hash of its name that stays the same when the list is reordered, or the corpus moved
identities.npy  its recording, span and channel
speakers.npy  a hash of its speaker, or 0
shards.npy    a hash of the archive that holds its audio, or 0
labelled.npy  whether a model wrote its text
marked.npy    what its list's split column says, as an index into the `splits` of index.json
languages.npy its language, as an index into the `languages` of index.json
cells.npy     its values in the columns of `data.score_by`, as an index into index.json's `cells`
tags.json     the tags of each text that has any, as it was written
index.json    the version, what it was built from, the alphabet and the findings
"""

import itertools
import json
import mmap
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asr.data.readers.split_names import split_named_in
from asr.data.utterance import Audio, ModelLabelled, Utterance
from asr.support.errors import Finding

VERSION = 6


def key_of(identifier: str) -> int:
    return zlib.crc32(identifier.encode(errors="replace"))


def pack_record(utterance: Utterance) -> bytes:
    identifier, where, text, speaker, _, origin, *_ = utterance
    source, offset, duration, channel, kind, place = where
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
    """Read the utterances in an index folder, as their dataset module gave them."""

    def __init__(self, folder: Path) -> None:
        self.offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        with (folder / "records.bin").open("rb") as file:
            is_empty = not self.offsets[-1]  # An empty file cannot be mapped.
            self._bytes = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(self._bytes) != self.offsets[-1]:
            raise ValueError(f"{folder} is damaged")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, position: int) -> Utterance:
        return unpack_record(self._bytes[self.offsets[position] : self.offsets[position + 1]])

    def recordings(self, first: int = 0, stop: int | None = None) -> Iterator[tuple[str, str, str]]:
        """Yield the source, kind and place of each record's audio, faster than unpacking it."""
        stop = len(self) if stop is None else min(stop, len(self))
        for position in range(first, stop, 10_000):
            offsets = self.offsets[position : min(position + 10_000, stop) + 1].tolist()
            for start, end in itertools.pairwise(offsets):
                fields = self._bytes[start:end].decode(errors="surrogatepass").split("\0", 7)
                yield fields[1], fields[5], fields[6]


class Index(Records):
    dropped: Sequence[int] = ()  # The positions that `data.corrections` takes out.

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder
        self.seconds, self._flags, self.keys, self.names, self.speakers, self.shards = (
            np.load(folder / f"{name}.npy", mmap_mode="r")
            for name in ("seconds", "flags", "keys", "names", "speakers", "shards")
        )
        self.identities = np.load(folder / "identities.npy", mmap_mode="r")
        self.model_labelled = np.load(folder / "labelled.npy", mmap_mode="r")
        self.languages = np.load(folder / "languages.npy", mmap_mode="r")
        self._cells = np.load(folder / "cells.npy", mmap_mode="r")
        self.meta = json.loads((folder / "index.json").read_bytes())
        self.characters: dict[str, int] = self.meta["characters"]
        self.findings = [Finding(*fields) for fields in self.meta["findings"]]

    def __getitem__(self, position: int) -> Utterance:
        utterance = super().__getitem__(position)
        if self.model_labelled[position]:
            utterance = ModelLabelled(*utterance)
        suffix = f"-{position + 1}" if self._flags[position] else ""
        return utterance._replace(
            id=utterance.id + suffix,
            seconds=float(self.seconds[position]),
            language=self.meta["languages"][self.languages[position]],
            columns=dict(self.meta["cells"][self._cells[position]]) or None,
        )

    def split_mask(self, name: str) -> np.ndarray | None:
        """Return a mask of the rows that the split column gives to a subset, or None without one.

        A column counts if it names a usual split, and not the same one in every row.
        """
        cells: list[str] = self.meta["splits"]
        splits = [split_named_in(cell) for cell in cells]
        if not any(splits) or len(set(splits)) < 2:
            return None
        if "train" not in splits:  # Only the other splits' rows are marked.
            splits = [split or "train" for split in splits]
        numbers = [number for number, names in enumerate(zip(cells, splits)) if name in names]
        return np.isin(np.load(self.folder / "marked.npy"), numbers)

    def tags(self) -> dict[int, list[str]]:
        """Return the tags of each text that has any, keyed by the text's position."""
        return dict(json.loads((self.folder / "tags.json").read_bytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.folder,)
