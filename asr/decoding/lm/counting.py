"""Count the n-grams of texts in one pass. Memory grows only with the distinct n-grams."""

import array
import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from asr.decoding.lm.ngrams import MARKERS, UNKNOWN
from asr.support.native.jit import inlined, serial

Sentences = Iterable[list[str]]

# The markers' numbers as words, and their rows among the unigrams.
START_NUMBER, END_NUMBER, UNKNOWN_NUMBER = range(3)
NO_ROW = -1

_BLOCK = 2**20  # Words.
_MAX_LOAD, _NEW_LOAD = 0.75, 0.5


class Level:
    """A level has a row for each n-gram of one order, which refers to two rows one order below."""

    def __init__(self, num_texts: int) -> None:
        self.contexts = np.empty(0, np.int32)  # The n-gram without its last word.
        self.suffixes = np.empty(0, np.int32)  # The n-gram without its first word.
        self.words = np.empty(0, np.int32)  # Its last word.
        self.counts = np.empty((0, num_texts), np.uint32)
        self._slots = np.empty(0, np.int32)  # A hash table of rows.

    def rows_of(self, contexts: ndarray, words: ndarray, suffixes: ndarray) -> ndarray:
        """Return each n-gram's row, adding new ones, or NO_ROW where the context is NO_ROW."""
        size, max_size = len(self.words), len(self.words) + len(words)
        if max_size > _MAX_LOAD * len(self._slots):
            self.forget_slots()
            self._slots = np.full(int(max_size / _NEW_LOAD), NO_ROW, np.int32)
            _fill_slots(self._slots, self.contexts, self.words)
        self._resize(max_size)
        rows = np.empty(len(words), np.int32)
        columns = self.contexts, self.words, self.suffixes
        self._resize(_find_or_add(self._slots, columns, size, (contexts, words, suffixes), rows))
        return rows

    def forget_slots(self) -> None:
        self._slots = np.empty(0, np.int32)

    def _resize(self, size: int) -> None:
        for column in self.contexts, self.suffixes, self.words, self.counts:
            column.resize((size, *column.shape[1:]), refcheck=False)  # In place, without a copy.


class NgramCounts:
    def __init__(self, order: int, texts: list[Sentences]) -> None:
        """Count each text in a separate column."""
        self.numbers: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self.levels = [Level(len(texts)) for _ in range(order)]
        markers = np.array([self.numbers[marker] for marker in MARKERS], np.int32)
        self.levels[0].rows_of(np.zeros_like(markers), markers, np.zeros_like(markers))
        for column, sentences in enumerate(texts):
            for words in _blocks(sentences, self.numbers.__getitem__):
                for level, rows in zip(self.levels, self._rows(words)):
                    np.add.at(level.counts[:, column], rows[rows != NO_ROW], np.uint32(1))
        self.levels[0].counts[START_NUMBER] = 0  # It is only ever a context.

    def locate(self, sentences: Sentences) -> ndarray:
        """Return [order, words]: the row of each n-gram that ends at a word or a sentence's end.

        N-grams that the texts lack get rows with no count.
        """
        blocks = [np.empty((len(self.levels), 0), np.int32)]
        for words in _blocks(sentences, lambda word: self.numbers.get(word, self.numbers[UNKNOWN])):
            blocks.append(np.array(list(self._rows(words)))[:, words != START_NUMBER])
        return np.hstack(blocks)

    def _rows(self, words: ndarray) -> Iterator[ndarray]:
        contexts = rows = np.zeros_like(words)
        for level in self.levels:
            rows = level.rows_of(contexts, words, rows)
            yield rows
            contexts = np.where(words == START_NUMBER, np.int32(NO_ROW), np.roll(rows, 1))


def _blocks(sentences: Sentences, number_of: Callable[[str], int]) -> Iterator[ndarray]:
    """Yield blocks of word numbers, with each sentence between its markers."""
    block = array.array("i")
    for sentence in sentences:
        block.append(START_NUMBER)
        block.extend([number for number in map(number_of, sentence) if number > END_NUMBER])
        block.append(END_NUMBER)
        if len(block) >= _BLOCK:
            yield np.array(block, np.int32)
            del block[:]
    if block:
        yield np.array(block, np.int32)


@inlined
def _slot(slots: ndarray, contexts: ndarray, words: ndarray, context: int, word: int) -> int:
    bits = (np.uint64(context) << np.uint64(32) | np.uint64(word)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(31)) * np.uint64(0x94D049BB133111EB)
    slot: Any = np.int64((bits >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32))
    while slots[slot] != NO_ROW and (words[slots[slot]], contexts[slots[slot]]) != (word, context):
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@serial
def _fill_slots(slots: ndarray, contexts: ndarray, words: ndarray) -> None:
    for row in range(len(words)):
        slots[_slot(slots, contexts, words, contexts[row], words[row])] = row


@serial
def _find_or_add(
    slots: ndarray,
    columns: tuple[ndarray, ndarray, ndarray],
    size: int,
    ngrams: tuple[ndarray, ndarray, ndarray],
    rows: ndarray,
) -> int:
    """Write each n-gram's row to `rows`, adding the new n-grams. Return the level's new size."""
    contexts, words, suffixes = columns
    for index, (context, word, suffix) in enumerate(zip(*ngrams)):
        rows[index] = NO_ROW
        if context != NO_ROW:
            slot = _slot(slots, contexts, words, context, word)
            if slots[slot] == NO_ROW:
                slots[slot] = size
                contexts[size], words[size], suffixes[size] = context, word, suffix
                size += 1
            rows[index] = slots[slot]
    return size
