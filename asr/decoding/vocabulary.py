"""Build the tables that tell a beam search which words are allowed, and what each one scores."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.lm.estimate import estimate
from asr.decoding.lm.ngrams import NO_WORD, NgramModel, Ngrams, score_after
from asr.decoding.trie import NO_NODE, ROOT, Trie, build_trie, child
from asr.support.native.jit import serial
from asr.text import WORDSEP

_SPELLING_ORDER = 5
_MAX_UNKNOWN = 0.5


class Lookup(NamedTuple):
    """A lookup finds words or units by their letters."""

    trie: Trie
    numbers: ndarray  # The language model's number for each node's string, or NO_WORD.
    # The best score of a word with each node's prefix. Without it, a hypothesis in mid-word
    # would outrank those whose words are already scored.
    lookaheads: ndarray


class Spelling(NamedTuple):
    """This model of letters is estimated from the known words, and scores the unknown ones."""

    model: Ngrams
    numbers: ndarray  # The model's number for each code point.
    prefix_scores: ndarray  # The score of each node's letters in the trie of words.
    all_unknown: float  # Added to `<unk>`'s score, this gives all unknown words' total score.


class Cuts(NamedTuple):
    """Where no longer unit fits, a node's string is cut into units, and a rest that may grow.

    This is the longest match from the left, in linear time (Song et al., 2021).
    """

    starts: ndarray  # [nodes + 1], into `units`
    units: ndarray
    rests: ndarray
    has_separator: bool
    starts_with_separator: bool  # Also before a sentence's first word, as pieces do.


class Tables(NamedTuple):
    """The search's kernels read these tables. A table that a search does not need is empty."""

    lm: Ngrams
    lm_history: int  # How many words back the language model looks.
    words: Lookup
    closed: bool
    scores_words: bool
    spelling: Spelling
    rare_word: float  # The score of the language model's median word.
    scores_units: bool
    units: Lookup
    cuts: Cuts


class Vocabulary:
    def __init__(
        self,
        words: Mapping[str, str],
        lm: NgramModel | None,
        closed: bool,
        units: Mapping[str, str] | None = None,
    ) -> None:
        """`words` maps each word, as the tokens write it, to the language model's name for it.

        `units` maps units in the same way, for a model whose units have no separator between them.
        """
        self.lm, self.closed, self.scores_words = lm, closed, bool(lm and not units)
        self.letters = set("".join([*words, *(units or ())]))
        self.num_words, lm = len(words), lm or _empty_model()
        word_lookup = _lookup(words, lm if self.scores_words else None)
        known = lm.arrays.unigrams[[lm.numbers[word] for word in lm.words], 0]
        rare_word = float(np.median(known)) if len(known) else 0.0
        spelled = words if self.scores_words else {}
        spelling_model = _spelling_model(spelled)
        unit_lookup = _lookup(units or {}, lm)
        self.tables = Tables(
            lm.arrays,
            lm.order - 1,
            word_lookup,
            closed,
            self.scores_words,
            _spelling(spelling_model, word_lookup.trie, _all_unknown(lm, rare_word)),
            rare_word,
            bool(units),
            unit_lookup,
            _cuts(unit_lookup, units or {}, lm.arrays.unknown),
        )
        # A hypothesis keeps the last words, and then the last letters of its word.
        self.history = np.concatenate([lm.history(), spelling_model.history()])


def _empty_model() -> NgramModel:
    return NgramModel.from_log10([], 1, np.zeros((0, 2)), [])


def _lookup(names: Mapping[str, str], lm: NgramModel | None) -> Lookup:
    trie, nodes = build_trie(list(names))
    numbers = np.full(len(trie.letters), NO_WORD, np.int32)
    lookaheads = np.full(len(trie.letters), -np.inf, np.float32)
    numbers[nodes] = [lm.numbers[name] for name in names.values()] if lm else 0
    lookaheads[nodes] = lm.arrays.unigrams[numbers[nodes], 0] if lm else 0
    _raise_to_best_child(trie.parents, lookaheads)
    lookaheads[ROOT] = 0
    return Lookup(trie, numbers, lookaheads)


@serial
def _raise_to_best_child(parents: ndarray, scores: ndarray) -> None:
    for node in range(len(parents) - 1, 0, -1):
        scores[parents[node]] = max(scores[parents[node]], scores[node])


def _spelling_model(words: Collection[str]) -> NgramModel:
    """Estimate a letter model, counting each word once: new words are spelled like rare ones."""
    return estimate([map(list, words)], _SPELLING_ORDER).as_model() if words else _empty_model()


def _all_unknown(lm: NgramModel, rare_word: float) -> float:
    """Return what to add to `<unk>`'s score, which most toolkits give for one unseen word only.

    All unseen words are about as likely as all rare words, as in Good and Turing's estimate.
    """
    together = min(rare_word + math.log(max(len(lm.words), 1)), math.log(_MAX_UNKNOWN))
    return max(together - float(lm.arrays.unigrams[lm.arrays.unknown, 0]), 0.0)


def _spelling(model: NgramModel, trie: Trie, all_unknown: float) -> Spelling:
    points = [ord(letter) for letter in model.words]
    # The last entry stands for all higher code points.
    numbers = np.full(max(points, default=0) + 2, model.arrays.unknown, np.int32)
    numbers[points] = [model.numbers[letter] for letter in model.words]
    spelling = Spelling(model.arrays, numbers, np.zeros(len(trie.letters), np.float32), all_unknown)
    if points:
        _score_nodes(spelling, trie, model.history())
    return spelling


@serial
def _score_nodes(spelling: Spelling, trie: Trie, history: ndarray) -> None:
    for node in range(1, len(trie.letters)):
        history[:] = NO_WORD
        before = trie.parents[node]
        for back in range(len(history)):
            if before == ROOT:
                history[back] = spelling.model.start
                break
            history[back], before = spelling.numbers[trie.letters[before]], trie.parents[before]
        score = score_after(spelling.model, history, spelling.numbers[trie.letters[node]])
        spelling.prefix_scores[node] = spelling.prefix_scores[trie.parents[node]] + score


def _cuts(lookup: Lookup, units: Collection[str], unknown: int) -> Cuts:
    trie = Trie(*(part.tolist() for part in lookup.trie))
    cut_off: list[list[int]] = [[]]
    rests = [ROOT]
    for node, number in enumerate(lookup.numbers.tolist()[1:], 1):
        parent, letter, rest = trie.parents[node], trie.letters[node], NO_NODE
        cut = [number] if number != NO_WORD else []
        if not cut:
            while parent != ROOT and rest == NO_NODE:
                cut, parent = cut + cut_off[parent], rests[parent]
                rest = child.py_func(trie, parent, letter)
            cut += [unknown] if rest == NO_NODE else []
        cut_off.append(cut)
        rests.append(max(rest, ROOT))
    return Cuts(
        np.cumsum([0, *map(len, cut_off)]),
        np.array([number for cut in cut_off for number in cut], np.int32),
        np.array(rests, np.int32),
        any(WORDSEP in unit for unit in units),
        any(unit.startswith(WORDSEP) and unit != WORDSEP for unit in units),
    )
