"""Estimate an n-gram model with interpolated, modified Kneser-Ney (Chen and Goodman, 1998).

Two texts give a model each, and these are mixed on the n-grams of both. The back-off weights are
found last, as those that make each context sum to one, so they also allow for mixing and pruning.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.lm.counting import (
    END_NUMBER,
    NO_ROW,
    START_NUMBER,
    UNKNOWN_NUMBER,
    Level,
    NgramCounts,
    Sentences,
)
from asr.decoding.lm.ngrams import MARKERS, NgramModel, entries, keys_of
from asr.support.errors import InputError
from asr.support.native.jit import serial

# Word numbers [n-grams, order], with their log10 probabilities and back-off weights.
NgramBatch = tuple[ndarray, ndarray, ndarray]

# For counts of 1, 2 and more, where the text is too small to estimate them from.
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_BATCH = 2**16
_TINY = 1e-99


class Fit(NamedTuple):
    """How well a model predicts a validation text."""

    perplexity: float  # Of the known units and the sentences' ends.
    units: int
    unknown: int


class _Order(NamedTuple):
    contexts: ndarray
    words: ndarray
    is_kept: ndarray
    scores: ndarray
    backoffs: ndarray


@dataclass
class Estimate:
    names: list[str]
    orders: list[_Order]
    weight: float  # Of the first text.
    fit: Fit | None

    @property
    def sizes(self) -> list[int]:
        return [size for order in self.orders if (size := int(order.is_kept.sum()))]

    def batches(self) -> Iterator[Iterator[NgramBatch]]:
        """For each order, its n-grams sorted by their words."""
        word_ranks = np.array(self.names, object).argsort().argsort()
        ranks = np.zeros(1, np.int32)
        for number, order in enumerate(self.orders[: len(self.sizes)]):
            keys = ranks[order.contexts] * np.int64(len(self.names))
            keys += word_ranks.astype(np.int32)[order.words]
            rows = keys.argsort()
            del keys
            ranks = np.empty(len(rows), np.int32)
            ranks[rows] = np.arange(len(rows), dtype=np.int32)
            yield self._batches(number, rows)

    def as_model(self) -> NgramModel:
        unigrams, *longer = (list(batches) for batches in self.batches())
        words, scores, backoffs = map(np.concatenate, zip(*unigrams))
        numbers = np.zeros(len(self.names), np.int64)
        numbers[words[:, 0]] = range(len(words))
        packed = [
            entries(keys_of(numbers[ngrams]), *weights)
            for batches in longer
            for ngrams, *weights in batches
        ]
        names = [self.names[word] for word in words[:, 0]]
        weights = np.column_stack([scores, backoffs])
        return NgramModel.from_log10(names, 1 + len(longer), weights, packed)

    def _batches(self, number: int, in_order: ndarray) -> Iterator[NgramBatch]:
        own = self.orders[number]
        for start in range(0, len(in_order), _BATCH):
            rows = in_order[start : start + _BATCH]
            kept = rows = rows[own.is_kept[rows]]
            columns = []
            for order in self.orders[number::-1]:
                columns.append(order.words[rows])
                rows = order.contexts[rows]
            if len(kept):
                yield np.column_stack(columns[::-1]), own.scores[kept], own.backoffs[kept]


def estimate(
    texts: list[Sentences],
    order: int,
    prune: Sequence[int] = (0,),
    validation: Sentences = (),
    weight: float | None = None,
) -> Estimate:
    """A model of one text, or of two, of which the first has `weight`.

    By default that is the best for `validation`, or else a half. An n-gram is left out if it was
    seen no more often than `prune` says for its order, whose last number holds for higher orders.
    """
    counted = NgramCounts(order, texts)
    located, levels, names = counted.locate(validation), counted.levels, list(counted.numbers)
    if not levels[0].counts[len(MARKERS) :].any(0).all():
        raise InputError("The text has no words to estimate a language model from.")
    for level in levels:
        level.forget_slots()
    thresholds = [*prune, *[prune[-1]] * order]
    kept = [level.counts.sum(1, np.uint32) > least for level, least in zip(levels, thresholds)]
    kept[0][: len(MARKERS)] = True

    mixed, *others = (_kneser_ney(levels, column) for column in range(len(texts)))
    for level in levels:
        del level.counts
    if not others:
        weight = 1.0
    else:
        (other,) = others
        if weight is None:
            weight = _best_weight(_at(located, mixed), _at(located, other))
        for probabilities in mixed:
            probabilities *= weight
            probabilities += np.multiply(other[0], 1 - weight, out=other.pop(0))

    backoffs = _back_off(levels, mixed, kept)
    fit = _fit(located, _at(located, mixed), kept[0])
    orders = [
        _Order(level.contexts, level.words, is_kept, _log10(mixed.pop(0)), weights)
        for level, is_kept, weights in zip(levels, kept, backoffs)
    ]
    return Estimate(names, orders, weight, fit)


def _kneser_ney(levels: list[Level], column: int) -> list[ndarray]:
    """The probability of every row by one text's counts, also of those that it lacks."""
    found = [np.array([1 / (len(levels[0].words) - 1)])]  # All words but the start are alike.
    for level, above in zip(levels, [*levels[1:], None]):
        counts = np.ascontiguousarray(level.counts[:, column])
        if above:
            # An n-gram counts the different words before it, unless it starts a sentence.
            before = np.zeros_like(counts)
            np.add.at(before, above.suffixes[above.counts[:, column] > 0], np.uint32(1))
            counts = np.where(before, before, counts)
        discounts, lower = np.array([0.0, *_discounts(counts)]), found[-1]
        found.append(np.empty(len(counts)))
        sums = np.zeros((len(lower), 2))
        _interpolate(level.contexts, level.suffixes, counts, discounts, lower, sums, found[-1])
    found[1][START_NUMBER] = 0
    return found[1:]


def _discounts(counts: ndarray) -> tuple[float, ...]:
    having = {count: np.count_nonzero(counts == count) for count in (1, 2, 3, 4)}
    if not all(having.values()):
        return _FALLBACK_DISCOUNTS
    base = having[1] / (having[1] + 2 * having[2])
    found = tuple(k - (k + 1) * base * having[k + 1] / having[k] for k in (1, 2, 3))
    return found if min(found) > 0 else _FALLBACK_DISCOUNTS


@serial
def _interpolate(
    contexts: ndarray,
    suffixes: ndarray,
    counts: ndarray,
    discounts: ndarray,
    lower: ndarray,
    sums: ndarray,
    probabilities: ndarray,
) -> None:
    for context, count in zip(contexts, counts):
        sums[context, 0] += count
        sums[context, 1] += discounts[min(count, 3)]
    for row, (context, suffix, count) in enumerate(zip(contexts, suffixes, counts)):
        total, freed = sums[context, 0], sums[context, 1]
        own = count - discounts[min(count, 3)]
        probabilities[row] = (own + freed * lower[suffix]) / total if total else lower[suffix]


def _back_off(levels: list[Level], found: list[ndarray], kept: list[ndarray]) -> list[ndarray]:
    """The log10 weights. Each row that is not kept gets the probability that they give it."""
    found[0][UNKNOWN_NUMBER] += found[0][~kept[0]].sum()
    found[0][~kept[0]] = found[0][UNKNOWN_NUMBER]
    backoffs = []
    for level, is_kept, own, lower in zip(levels[1:], kept[1:], found[1:], found):
        left = np.ones((len(lower), 2))
        _share_out(level.contexts, level.suffixes, is_kept, lower, left, own)
        backoffs.append(_log10(left[:, 0]))
    return [*backoffs, np.broadcast_to(np.float32(0), len(kept[-1]))]


@serial
def _share_out(
    contexts: ndarray,
    suffixes: ndarray,
    is_kept: ndarray,
    lower: ndarray,
    left: ndarray,
    probabilities: ndarray,
) -> None:
    """`left` starts at one. Its first column ends as each context's back-off weight."""
    for row in range(len(contexts)):
        if is_kept[row]:
            left[contexts[row], 0] -= probabilities[row]
            left[contexts[row], 1] -= lower[suffixes[row]]
    for context in range(len(left)):
        is_all_seen = min(left[context, 0], left[context, 1]) <= 0
        left[context, 0] = 1.0 if is_all_seen else left[context, 0] / left[context, 1]
    for row in range(len(contexts)):
        if not is_kept[row]:
            probabilities[row] = left[contexts[row], 0] * lower[suffixes[row]]


def _at(located: ndarray, found: list[ndarray]) -> ndarray:
    """Each located word's probability, from the longest n-gram that ends in it."""
    probabilities = np.empty(located.shape[1])
    for rows, own in zip(located, found):
        probabilities[rows != NO_ROW] = own[rows[rows != NO_ROW]]
    return probabilities


def _best_weight(first: ndarray, second: ndarray) -> float:
    """By expectation maximisation."""
    weight = 0.5
    for _ in range(100 if len(first) else 0):
        weight = float(np.mean(weight * first / (weight * first + (1 - weight) * second)))
    return weight


def _fit(located: ndarray, probabilities: ndarray, is_kept: ndarray) -> Fit | None:
    if not len(words := located[0]):
        return None
    is_known = is_kept[words] & (words != UNKNOWN_NUMBER)
    perplexity = math.exp(-np.log(probabilities[is_known]).mean())
    return Fit(perplexity, int((words != END_NUMBER).sum()), int((~is_known).sum()))


def _log10(values: ndarray) -> ndarray:
    """This overwrites its input."""
    return np.log10(np.maximum(values, _TINY, out=values), out=values).astype(np.float32)
