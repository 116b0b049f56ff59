"""Represent a split as a selection of the utterances in one or more indexes."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray

from asr.data.corpus.index import Index
from asr.data.hashing import digest
from asr.data.utterance import Utterance
from asr.support.errors import Finding


class Corpus:
    def __init__(
        self,
        indexes: Sequence[Index],
        weights: Sequence[float] | None = None,
        selection: ndarray | None = None,
    ) -> None:
        self.indexes = list(indexes)
        self.index_weights = list(weights or [1.0] * len(indexes))
        self.selection = selection  # Positions in the joined indexes; None for all of them.
        self._starts = [0, *itertools.accumulate(map(len, indexes))]

    def __len__(self) -> int:
        return self._starts[-1] if self.selection is None else len(self.selection)

    def __getitem__(self, position: int) -> Utterance:
        index, row = self._find(position)
        return index[row]

    def identity_of(self, position: int) -> np.void:
        index, row = self._find(position)
        return index.identities[row]

    def __iter__(self) -> Iterator[Utterance]:
        return (self[position] for position in range(len(self)))

    def __add__(self, other: "Corpus") -> "Corpus":
        joined = Corpus(self.indexes + other.indexes, self.index_weights + other.index_weights)
        if self.selection is not None or other.selection is not None:
            joined.selection = np.r_[self.positions, other.positions + self._starts[-1]]
        return joined

    def select(self, chosen: ndarray) -> "Corpus":
        """Return the utterances at these positions, or where this mask is true."""
        if chosen.dtype == bool and chosen.all():
            return self
        return Corpus(self.indexes, self.index_weights, self.positions[chosen])

    def without_dropped(self) -> "Corpus":
        dropped = [start + n for start, i in zip(self._starts, self.indexes) for n in i.dropped]
        return self.select(~np.isin(self.positions, dropped)) if dropped else self

    def without_repeats(self) -> "Corpus":
        """Drop each utterance that has the id, the audio and the text of an earlier one."""
        keys, kept, seen = self.keys, np.ones(len(self), bool), set()
        _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        for position in (sizes[group] > 1).nonzero()[0].tolist():
            utterance = self[position]
            content = keys[position], utterance.audio, utterance.text
            kept[position] = content not in seen
            seen.add(content)
        return self.select(kept)

    @property
    def positions(self) -> ndarray:
        return np.arange(len(self)) if self.selection is None else self.selection

    @property
    def seconds(self) -> ndarray:
        """Return each utterance's duration, or NaN where the audio is unusable."""
        return self._column([index.seconds for index in self.indexes])

    @property
    def keys(self) -> ndarray:
        return self._column([index.keys for index in self.indexes])

    @property
    def names(self) -> ndarray:
        return self._column([index.names for index in self.indexes])

    @property
    def identities(self) -> ndarray:
        return self._column([index.identities for index in self.indexes])

    @property
    def speakers(self) -> ndarray:
        return self._column([index.speakers for index in self.indexes])

    @property
    def languages(self) -> ndarray:
        """Return a number for each utterance, which is the same where its language is."""
        names = [index.meta["languages"] for index in self.indexes]
        numbers = {name: number for number, name in enumerate(sorted(set().union(*names)))}
        tables = [np.array([numbers[name] for name in part], int) for part in names]
        return self._column([table[index.languages] for table, index in zip(tables, self.indexes)])

    @property
    def shards(self) -> ndarray:
        return self._column([index.shards for index in self.indexes])

    @property
    def row_groups(self) -> ndarray:
        """Return `shards`, with 0 for each utterance whose audio is not in a Parquet file."""
        shards = self.shards
        distinct, firsts = np.unique(shards, return_index=True)
        in_parquet = [self[first].audio.kind == "parquet" for first in firsts]
        return np.where(np.isin(shards, distinct[in_parquet]), shards, 0)

    @property
    def model_labelled(self) -> ndarray:
        return self._column([index.model_labelled for index in self.indexes])

    @property
    def weights(self) -> ndarray | None:
        if set(self.index_weights) == {1.0}:
            return None
        return self._column([np.full(len(i), w) for i, w in zip(self.indexes, self.index_weights)])

    @property
    def characters(self) -> collections.Counter[str]:
        """Count over the whole indexes, so that a subset or filter does not change the alphabet."""
        counts = (collections.Counter(index.characters) for index in self.indexes)
        return sum(counts, collections.Counter())

    def tags(self) -> collections.Counter[str]:
        """Count the tags of these utterances' texts as they were written."""
        by_position = {
            start + position: tags
            for start, index in zip(self._starts, self.indexes)
            for position, tags in index.tags().items()
        }
        chosen = self.positions[np.isin(self.positions, list(by_position))].tolist()
        return collections.Counter(tag for position in chosen for tag in by_position[position])

    @property
    def findings(self) -> list[Finding]:
        return list(dict.fromkeys(finding for index in self.indexes for finding in index.findings))

    @property
    def fingerprint(self) -> str:
        """Hash the texts, lengths and selection. Moving the corpus does not change the hash."""
        chosen = None if self.selection is None else [len(self), int(self.selection.sum())]
        return digest([i.meta["fingerprint"] for i in self.indexes], self.index_weights, chosen)

    def _find(self, position: int) -> tuple[Index, int]:
        position = int(position if self.selection is None else self.selection[position])
        part = bisect.bisect_right(self._starts, position) - 1
        return self.indexes[part], position - self._starts[part]

    def _column(self, parts: list[ndarray]) -> ndarray:
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return joined if self.selection is None else joined[self.selection]
