"""These kernels add a letter to a hypothesis, and score its text.

Each takes a HYPOTHESIS record and its history, and changes both in place.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from asr.config import DecodeConfig
from asr.decoding.hotwords import Automaton, follow
from asr.decoding.lm.ngrams import NO_WORD, push_history, score_after
from asr.decoding.trie import NO_NODE, ROOT, SEPARATOR, child
from asr.decoding.vocabulary import Tables
from asr.support.native.jit import inlined

HYPOTHESIS = np.dtype(
    [
        ("text", np.uint64),  # A hash of its letters.
        ("paths", np.float64),  # The summed score of the paths that give it.
        ("best_path", np.float64),  # The largest term of that sum, whose path is kept.
        ("settled", np.float64),  # The weighted scores of its complete words and hotwords.
        ("lookahead", np.float32),  # The weighted score that its last word has at best.
        ("pending", np.float32),  # The weighted points of a partly matched hotword.
        ("spelling", np.float32),  # The score of its last word's letters.
        ("word_node", np.int32),
        ("unit_node", np.int32),
        ("hotword_node", np.int32),
        ("label", np.int32),  # The label of its last frame.
        ("repeatable", np.int32),  # The label whose token a repeat label would write.
        ("parent", np.int32),  # Its index in the previous frame's beam.
        ("in_word", np.bool_),
        ("has_words", np.bool_),
    ],
    align=True,
)


class Weights(NamedTuple):
    """These weights are the settings of the same names in the config's `decode` section."""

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
def add_letter(rules: Rules, hyp: Any, history: ndarray, letter: int) -> bool:
    """Add a letter to the hypothesis. Return False if the lexicon forbids it."""
    tables, weights = rules.tables, rules.weights
    if letter == SEPARATOR:
        return end_word(rules, hyp, history)
    match_hotword(rules, hyp, letter)
    is_hotword = hyp.hotword_node != ROOT
    if hyp.word_node != NO_NODE:
        hyp.word_node = child(tables.words.trie, hyp.word_node, letter)
    if tables.closed and hyp.word_node == NO_NODE and not is_hotword:
        return False

    if tables.scores_words:
        _spell(tables, hyp, history[tables.lm_history :], letter)
        best = -np.inf if hyp.word_node == NO_NODE else tables.words.lookaheads[hyp.word_node]
        if not tables.closed:
            unknown = tables.lm.unigrams[tables.lm.unknown, 0]
            best = max(best, unknown + _unknown_offset(rules, hyp.spelling))
        hyp.lookahead = weights.lm_weight * (max(best, tables.rare_word) if is_hotword else best)
    elif tables.scores_units:
        cuts = tables.cuts
        is_first = cuts.has_separator and not hyp.in_word
        if is_first and (hyp.has_words or cuts.starts_with_separator):
            _add_to_unit(rules, hyp, history, SEPARATOR)
        _add_to_unit(rules, hyp, history, letter)
    hyp.in_word = hyp.has_words = True
    return True


@inlined
def end_word(rules: Rules, hyp: Any, history: ndarray) -> bool:
    """End and score the current word. Return False if the lexicon forbids that word."""
    tables, weights = rules.tables, rules.weights
    if not hyp.in_word:
        return True
    match_hotword(rules, hyp, SEPARATOR)
    is_hotword = rules.hotwords.trie.parents[hyp.hotword_node] != ROOT
    word = NO_WORD if hyp.word_node == NO_NODE else tables.words.numbers[hyp.word_node]
    if tables.scores_units:
        while hyp.unit_node != ROOT:
            _cut(rules, hyp, history)
    else:
        hyp.settled += weights.word_score
    if tables.scores_words:
        hyp.settled += weights.lm_weight * _word_score(rules, hyp, history, word, is_hotword)
    hyp.word_node, hyp.lookahead, hyp.spelling, hyp.in_word = ROOT, 0, 0, False
    return word != NO_WORD or is_hotword or not tables.closed


@inlined
def end_sentence(rules: Rules, hyp: Any, history: ndarray) -> None:
    tables = rules.tables
    last_words = history[: tables.lm_history]
    hyp.settled += rules.weights.lm_weight * score_after(tables.lm, last_words, tables.lm.end)


@inlined
def match_hotword(rules: Rules, hyp: Any, letter: int) -> None:
    node = hyp.hotword_node = follow(rules.hotwords, hyp.hotword_node, letter)
    hyp.settled += rules.weights.hotword_score * rules.hotwords.earned[node]
    hyp.pending = rules.weights.hotword_score * rules.hotwords.pending[node]


@inlined
def _word_score(rules: Rules, hyp: Any, history: ndarray, word: int, is_hotword: bool) -> float:
    """Score a finished word. A hotword that the model lacks counts as one of its rare words."""
    lm, letters = rules.tables.lm, rules.tables.spelling.model
    size = rules.tables.lm_history
    last_words, last_letters = history[:size], history[size:]
    score = score_after(lm, last_words, lm.unknown if word == NO_WORD else word)
    if word == NO_WORD:
        spelling = hyp.spelling + score_after(letters, last_letters, letters.end)
        as_rare = rules.tables.rare_word - lm.unigrams[lm.unknown, 0] if is_hotword else -np.inf
        score += max(_unknown_offset(rules, spelling), as_rare)
    push_history(last_words, lm.unknown if word == NO_WORD else word)
    for back in range(len(last_letters)):
        last_letters[back] = NO_WORD if back else letters.start
    return score


@inlined
def _unknown_offset(rules: Rules, spelling: float) -> float:
    """Return what an unknown word's score adds to the score of `<unk>`."""
    weights = rules.weights
    spelled = rules.tables.spelling.all_unknown + spelling
    return weights.unknown_score + weights.spelling_weight * spelled


@inlined
def _spell(tables: Tables, hyp: Any, last_letters: ndarray, letter: int) -> None:
    spelling = tables.spelling
    number = spelling.numbers[min(letter, len(spelling.numbers) - 1)]
    if hyp.word_node == NO_NODE:
        hyp.spelling += score_after(spelling.model, last_letters, number)
    else:
        hyp.spelling = spelling.prefix_scores[hyp.word_node]
    push_history(last_letters, number)


@inlined
def _add_to_unit(rules: Rules, hyp: Any, history: ndarray, letter: int) -> None:
    trie = rules.tables.units.trie
    node = child(trie, hyp.unit_node, letter)
    while node == NO_NODE and hyp.unit_node != ROOT:
        _cut(rules, hyp, history)
        node = child(trie, hyp.unit_node, letter)
    if node == NO_NODE:
        _score_unit(rules, hyp, history, rules.tables.lm.unknown)
    else:
        hyp.unit_node = node
        if trie.first_children[node] == trie.first_children[node + 1]:
            _cut(rules, hyp, history)
    hyp.lookahead = rules.weights.lm_weight * rules.tables.units.lookaheads[hyp.unit_node]


@inlined
def _cut(rules: Rules, hyp: Any, history: ndarray) -> None:
    cuts, node = rules.tables.cuts, hyp.unit_node
    for index in range(cuts.starts[node], cuts.starts[node + 1]):
        _score_unit(rules, hyp, history, cuts.units[index])
    hyp.unit_node = cuts.rests[node]


@inlined
def _score_unit(rules: Rules, hyp: Any, history: ndarray, unit: int) -> None:
    lm, weights = rules.tables.lm, rules.weights
    score = score_after(lm, history, unit) + (weights.unknown_score if unit == lm.unknown else 0)
    hyp.settled += weights.lm_weight * score + weights.word_score
    push_history(history, unit)
