"""The kernels that add a letter to a hypothesis, and score its text.

Each takes a HYPOTHESIS record and its history, and changes both in place.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from asr.config import DecodeConfig
from asr.decoding.hotwords import Automaton, follow
from asr.decoding.lm.ngrams import NO_WORD, remember, score_after
from asr.decoding.trie import NO_NODE, ROOT, SEPARATOR, child
from asr.decoding.vocabulary import Tables
from asr.support.native.jit import inlined

HYPOTHESIS = np.dtype(
    [
        ("text", np.uint64),  # A hash of its letters.
        ("paths", np.float64),  # The summed score of the paths that give it.
        ("largest", np.float64),  # The largest part of that sum, whose path it keeps.
        ("settled", np.float64),  # The weighted scores of its complete words and hotwords.
        ("lookahead", np.float32),  # The weighted score that its last word has at best.
        ("promised", np.float32),  # The weighted points of a hotword that is begun.
        ("spelling", np.float32),  # The score of its last word's letters.
        ("word_node", np.int32),
        ("unit_node", np.int32),
        ("hotword_node", np.int32),
        ("label", np.int32),  # That of its last frame.
        ("repeatable", np.int32),  # The label whose token a repeat label would write.
        ("parent", np.int32),  # Its place in the beam of the frame before.
        ("in_word", np.bool_),
        ("has_words", np.bool_),
    ],
    align=True,
)


class Weights(NamedTuple):
    """As in the config's `decode` section."""

    lm_weight: float
    word_score: float
    unknown_score: float
    spelling_weight: float
    hotword_score: float

    @classmethod
    def of(cls, config: DecodeConfig) -> "Weights":
        return cls(*(float(getattr(config, name)) for name in cls._fields))


class Rules(NamedTuple):
    tables: Tables
    hotwords: Automaton
    weights: Weights


@inlined
def write(rules: Rules, text: Any, history: ndarray, letter: int) -> bool:
    """False if the lexicon forbids it."""
    tables, weights = rules.tables, rules.weights
    if letter == SEPARATOR:
        return end_word(rules, text, history)
    match_hotword(rules, text, letter)
    is_listed = text.hotword_node != ROOT
    if text.word_node != NO_NODE:
        text.word_node = child(tables.words.trie, text.word_node, letter)
    if tables.closed and text.word_node == NO_NODE and not is_listed:
        return False

    if tables.scores_words:
        _spell(tables, text, history[tables.lm_history :], letter)
        best = -np.inf if text.word_node == NO_NODE else tables.words.lookaheads[text.word_node]
        if not tables.closed:
            unknown = tables.lm.unigrams[tables.lm.unknown, 0]
            best = max(best, unknown + _beyond_unk(rules, text.spelling))
        text.lookahead = weights.lm_weight * (max(best, tables.rare_word) if is_listed else best)
    elif tables.scores_units:
        cuts = tables.cuts
        is_first = cuts.has_separator and not text.in_word
        if is_first and (text.has_words or cuts.starts_with_separator):
            _add_to_unit(rules, text, history, SEPARATOR)
        _add_to_unit(rules, text, history, letter)
    text.in_word = text.has_words = True
    return True


@inlined
def end_word(rules: Rules, text: Any, history: ndarray) -> bool:
    """False if the lexicon forbids the word, which is scored all the same."""
    tables, weights = rules.tables, rules.weights
    if not text.in_word:
        return True
    match_hotword(rules, text, SEPARATOR)
    is_listed = rules.hotwords.trie.parents[text.hotword_node] != ROOT
    word = NO_WORD if text.word_node == NO_NODE else tables.words.numbers[text.word_node]
    if tables.scores_units:
        while text.unit_node != ROOT:
            _cut(rules, text, history)
    else:
        text.settled += weights.word_score
    if tables.scores_words:
        text.settled += weights.lm_weight * _word_score(rules, text, history, word, is_listed)
    text.word_node, text.lookahead, text.spelling, text.in_word = ROOT, 0, 0, False
    return word != NO_WORD or is_listed or not tables.closed


@inlined
def end_sentence(rules: Rules, text: Any, history: ndarray) -> None:
    tables = rules.tables
    last_words = history[: tables.lm_history]
    text.settled += rules.weights.lm_weight * score_after(tables.lm, last_words, tables.lm.end)


@inlined
def match_hotword(rules: Rules, text: Any, letter: int) -> None:
    node = text.hotword_node = follow(rules.hotwords, text.hotword_node, letter)
    text.settled += rules.weights.hotword_score * rules.hotwords.earned[node]
    text.promised = rules.weights.hotword_score * rules.hotwords.promised[node]


@inlined
def _word_score(rules: Rules, text: Any, history: ndarray, word: int, is_listed: bool) -> float:
    """A listed word that the model lacks counts as one of its rare words."""
    lm, letters = rules.tables.lm, rules.tables.spelling.model
    size = rules.tables.lm_history
    last_words, last_letters = history[:size], history[size:]
    score = score_after(lm, last_words, lm.unknown if word == NO_WORD else word)
    if word == NO_WORD:
        spelling = text.spelling + score_after(letters, last_letters, letters.end)
        as_rare = rules.tables.rare_word - lm.unigrams[lm.unknown, 0] if is_listed else -np.inf
        score += max(_beyond_unk(rules, spelling), as_rare)
    remember(last_words, lm.unknown if word == NO_WORD else word)
    for back in range(len(last_letters)):
        last_letters[back] = NO_WORD if back else letters.start
    return score


@inlined
def _beyond_unk(rules: Rules, spelling: float) -> float:
    """What an unknown word's score adds to that of `<unk>`."""
    weights = rules.weights
    own = rules.tables.spelling.all_unknown + spelling
    return weights.unknown_score + weights.spelling_weight * own


@inlined
def _spell(tables: Tables, text: Any, last_letters: ndarray, letter: int) -> None:
    spelling = tables.spelling
    number = spelling.numbers[min(letter, len(spelling.numbers) - 1)]
    if text.word_node == NO_NODE:
        text.spelling += score_after(spelling.model, last_letters, number)
    else:
        text.spelling = spelling.so_far[text.word_node]
    remember(last_letters, number)


@inlined
def _add_to_unit(rules: Rules, text: Any, history: ndarray, letter: int) -> None:
    trie = rules.tables.units.trie
    node = child(trie, text.unit_node, letter)
    while node == NO_NODE and text.unit_node != ROOT:
        _cut(rules, text, history)
        node = child(trie, text.unit_node, letter)
    if node == NO_NODE:
        _score_unit(rules, text, history, rules.tables.lm.unknown)
    else:
        text.unit_node = node
        if trie.first_children[node] == trie.first_children[node + 1]:
            _cut(rules, text, history)
    text.lookahead = rules.weights.lm_weight * rules.tables.units.lookaheads[text.unit_node]


@inlined
def _cut(rules: Rules, text: Any, history: ndarray) -> None:
    cuts, node = rules.tables.cuts, text.unit_node
    for place in range(cuts.starts[node], cuts.starts[node + 1]):
        _score_unit(rules, text, history, cuts.units[place])
    text.unit_node = cuts.rests[node]


@inlined
def _score_unit(rules: Rules, text: Any, history: ndarray, unit: int) -> None:
    lm, weights = rules.tables.lm, rules.weights
    score = score_after(lm, history, unit) + (weights.unknown_score if unit == lm.unknown else 0)
    text.settled += weights.lm_weight * score + weights.word_score
    remember(history, unit)
