"""Store a back-off n-gram model in flat arrays. Scores are natural logarithms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from asr.support.native.jit import inlined, serial

START, END, UNKNOWN = MARKERS = "<s>", "</s>", "<unk>"
NO_WORD = -1

# An n-gram is known by a hash of its words, from the last one back. It is KenLM's hash, because
# that toolkit's probing files hold nothing else of them. An empty slot has the key 0.
ENTRY = np.dtype([("key", "<u8"), ("score", "<f4"), ("backoff", "<f4")])
_KEY_FACTOR, _WORD_FACTOR = np.uint64(8978948897894561157), np.uint64(17894857484156487943)
_SLOTS_PER_ENTRY = 1.6
_LN_10 = math.log(10)


class Ngrams(NamedTuple):
    """The kernels read the model from these arrays."""

    unigrams: ndarray  # [words, 2]: each word's score and back-off weight
    longer: ndarray  # A hash table of ENTRY, with linear probing.
    start: int
    end: int
    unknown: int


class NgramModel:
    def __init__(self, names: list[str], order: int, unigrams: ndarray, longer: ndarray) -> None:
        """Number each word by its index in `names`, which must include all the markers."""
        self.names, self.order = names, order
        self.numbers = {name: number for number, name in enumerate(names)}
        self.words = [name for name in self.numbers if name not in MARKERS]
        self.arrays = Ngrams(unigrams, longer, *(self.numbers[marker] for marker in MARKERS))

    @classmethod
    def from_log10(
        cls, names: list[str], order: int, unigrams: ndarray, longer: list[ndarray]
    ) -> "NgramModel":
        """Build a model from log10 scores. `longer` holds arrays of ENTRY, and is emptied."""
        table = np.zeros(int(_SLOTS_PER_ENTRY * sum(map(len, longer))) + 1, ENTRY)
        while longer:
            _insert(table, longer.pop(0), _LN_10)
        names, unigrams = _with_markers(names, unigrams)
        return cls(names, order, (unigrams * _LN_10).astype(np.float32), table)

    def history(self) -> ndarray:
        """Return the history of a sentence's first word. A history has the latest word first."""
        history = np.full(self.order - 1, NO_WORD, np.int32)
        history[:1] = self.arrays.start
        return history


def marker_or_word(word: str) -> str:
    """Lower-case the word if it is a marker, which some toolkits write in capitals."""
    return word.lower() if word[:1] == "<" and word.lower() in MARKERS else word


def entries(keys: ndarray, scores: Any, backoffs: Any) -> ndarray:
    packed = np.empty(len(keys), ENTRY)
    packed["key"], packed["score"], packed["backoff"] = keys, scores, backoffs
    return packed


def keys_of(ngrams: ndarray) -> ndarray:
    """Hash word numbers [n-grams, order], whose columns are in the order of the text."""
    keys = ngrams[:, -1].astype(np.uint64)
    for words in ngrams.T[-2::-1]:
        keys = with_word_before(keys, words)
    return keys


def with_word_before(key: Any, word: Any) -> Any:
    return (key * _KEY_FACTOR) ^ (np.uint64(word + 1) * _WORD_FACTOR)


_with_word_before = inlined(with_word_before)


@inlined
def score_after(model: Ngrams, history: ndarray, word: int) -> float:
    score = np.float64(model.unigrams[word, 0])
    key, context = np.uint64(word), np.uint64(0)
    for back in range(len(history)):
        before = history[back]
        if before == NO_WORD:
            break
        key = _with_word_before(key, before)
        context = _with_word_before(context, before) if back else np.uint64(before)
        entry = model.longer[_slot(model.longer, key)]
        if entry.key:
            score = entry.score
        elif back:
            score += model.longer[_slot(model.longer, context)].backoff
        else:
            score += model.unigrams[before, 1]
    return score


@inlined
def push_history(history: ndarray, word: int) -> None:
    for back in range(len(history) - 1, 0, -1):
        history[back] = history[back - 1]
    if len(history):
        history[0] = word


@inlined
def _slot(table: ndarray, key: Any) -> int:
    """Return the key's slot, or else the empty slot where it would go."""
    slot: Any = np.int64(((key >> np.uint64(32)) * np.uint64(len(table))) >> np.uint64(32))
    while table[slot].key and table[slot].key != key:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@serial
def _insert(table: ndarray, new: ndarray, scale: float) -> None:
    for entry in new:
        if entry.key:
            slot = table[_slot(table, entry.key)]
            slot.key = entry.key
            slot.score, slot.backoff = scale * entry.score, scale * entry.backoff


def _with_markers(names: Sequence[str], unigrams: ndarray) -> tuple[list[str], ndarray]:
    names = [marker_or_word(name) for name in names]
    is_word = np.array([name not in MARKERS for name in names], bool)
    rarest = unigrams[is_word, 0].min(initial=0)
    missing = {START: -99, END: 0, UNKNOWN: rarest}
    missing = {name: score for name, score in missing.items() if name not in names}
    unigrams = np.vstack([unigrams, *([score, 0] for score in missing.values())])
    names += missing
    # A closed vocabulary has no score for other words, and some toolkits write -99.
    if unigrams[unknown := names.index(UNKNOWN), 0] <= -99:
        unigrams[unknown] = rarest, 0
    return names, unigrams
