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

from asr.decoding.lm import counting
from asr.decoding.lm.counting import NO_ROW, Level, NgramCounts, Sentences
from asr.decoding.lm.ngrams import MARKERS, NgramModel, entries, keys_of
from asr.support.errors import InputError
from asr.support.native.jit import serial

# Word numbers [n-grams, order], with their log10 probabilities and back-off weights.
NgramBatch = tuple[ndarray, ndarray, ndarray]

# These discount counts of 1, 2 and more, where the text is too small to estimate discounts.
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_BATCH = 2**16
_TINY = 1e-99


class Fit(NamedTuple):
    """A fit says how well a model predicts a validation text."""

    perplexity: float  # It covers the known units and the sentences' ends.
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
    weight: float  # The first text's share of the mixture.
    fit: Fit | None

    @property
    def sizes(self) -> list[int]:
        return [size for order in self.orders if (size := int(order.is_kept.sum()))]

    def batches(self) -> Iterator[Iterator[NgramBatch]]:
        """Yield, for each order, batches of its n-grams sorted by their words."""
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

    def _batches(self, number: int, sorted_rows: ndarray) -> Iterator[NgramBatch]:
        ngrams = self.orders[number]
        for start in range(0, len(sorted_rows), _BATCH):
            rows = sorted_rows[start : start + _BATCH]
            kept = rows = rows[ngrams.is_kept[rows]]
            columns = []
            for order in self.orders[number::-1]:
                columns.append(order.words[rows])
                rows = order.contexts[rows]
            if len(kept):
                yield np.column_stack(columns[::-1]), ngrams.scores[kept], ngrams.backoffs[kept]


def estimate(
    texts: list[Sentences],
    order: int,
    prune: Sequence[int] = (0,),
    validation: Sentences = (),
    weight: float | None = None,
) -> Estimate:
    """Estimate a model of one text, or a mixture of two in which the first has `weight`.

    The default weight is the best for `validation`, or else a half. An n-gram is left out if its
    count is at most `prune`'s entry for its order. The last entry also applies to higher orders.
    """
    counted = NgramCounts(order, texts)
    located, levels, names = counted.locate(validation), counted.levels, list(counted.numbers)
    if not levels[0].counts[len(MARKERS) :].any(0).all():
        raise InputError("The text has no words to estimate a language model from.")
    for level in levels:
        level.forget_slots()
    thresholds = [*prune, *[prune[-1]] * order]
    kept = [level.counts.sum(1, np.uint32) > limit for level, limit in zip(levels, thresholds)]
    kept[0][: len(MARKERS)] = True

    mixed, *others = (_kneser_ney(levels, column) for column in range(len(texts)))
    for level in levels:
        del level.counts
    if not others:
        weight = 1.0
    else:
        (other,) = others
        if weight is None:
            weight = _best_weight(_look_up(located, mixed), _look_up(located, other))
        for probabilities in mixed:
            probabilities *= weight
            probabilities += np.multiply(other[0], 1 - weight, out=other.pop(0))

    backoffs = _back_off(levels, mixed, kept)
    fit = _fit(located, _look_up(located, mixed), kept[0])
    orders = [
        _Order(level.contexts, level.words, is_kept, _log10(mixed.pop(0)), weights)
        for level, is_kept, weights in zip(levels, kept, backoffs)
    ]
    return Estimate(names, orders, weight, fit)


def _kneser_ney(levels: list[Level], column: int) -> list[ndarray]:
    """Return every row's probability by one text's counts, even for rows that the text lacks."""
    by_order = [np.array([1 / (len(levels[0].words) - 1)])]  # Uniform, except for the start.
    for level, above in zip(levels, [*levels[1:], None]):
        counts = np.ascontiguousarray(level.counts[:, column])
        if above:
            # An n-gram counts the different words before it, unless it starts a sentence.
            before = np.zeros_like(counts)
            np.add.at(before, above.suffixes[above.counts[:, column] > 0], np.uint32(1))
            counts = np.where(before, before, counts)
        discounts, lower = np.array([0.0, *_discounts(counts)]), by_order[-1]
        by_order.append(np.empty(len(counts)))
        sums = np.zeros((len(lower), 2))
        _interpolate(level.contexts, level.suffixes, counts, discounts, lower, sums, by_order[-1])
    by_order[1][counting.START_NUMBER] = 0
    return by_order[1:]


def _discounts(counts: ndarray) -> tuple[float, ...]:
    num_with = {count: np.count_nonzero(counts == count) for count in (1, 2, 3, 4)}
    if not all(num_with.values()):
        return _FALLBACK_DISCOUNTS
    base = num_with[1] / (num_with[1] + 2 * num_with[2])
    discounts = tuple(k - (k + 1) * base * num_with[k + 1] / num_with[k] for k in (1, 2, 3))
    return discounts if min(discounts) > 0 else _FALLBACK_DISCOUNTS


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
        kept = count - discounts[min(count, 3)]
        probabilities[row] = (kept + freed * lower[suffix]) / total if total else lower[suffix]


def _back_off(levels: list[Level], by_order: list[ndarray], kept: list[ndarray]) -> list[ndarray]:
    """Return the log10 back-off weights, and give each pruned row its backed-off probability."""
    by_order[0][counting.UNKNOWN_NUMBER] += by_order[0][~kept[0]].sum()
    by_order[0][~kept[0]] = by_order[0][counting.UNKNOWN_NUMBER]
    backoffs = []
    for level, is_kept, higher, lower in zip(levels[1:], kept[1:], by_order[1:], by_order):
        leftover = np.ones((len(lower), 2))
        _fill_back_offs(level.contexts, level.suffixes, is_kept, lower, leftover, higher)
        backoffs.append(_log10(leftover[:, 0]))
    return [*backoffs, np.broadcast_to(np.float32(0), len(kept[-1]))]


@serial
def _fill_back_offs(
    contexts: ndarray,
    suffixes: ndarray,
    is_kept: ndarray,
    lower: ndarray,
    leftover: ndarray,
    probabilities: ndarray,
) -> None:
    """Turn column 0 of `leftover`, which starts at one, into each context's back-off weight."""
    for row in range(len(contexts)):
        if is_kept[row]:
            leftover[contexts[row], 0] -= probabilities[row]
            leftover[contexts[row], 1] -= lower[suffixes[row]]
    for context in range(len(leftover)):
        is_all_seen = min(leftover[context, 0], leftover[context, 1]) <= 0
        leftover[context, 0] = 1.0 if is_all_seen else leftover[context, 0] / leftover[context, 1]
    for row in range(len(contexts)):
        if not is_kept[row]:
            probabilities[row] = leftover[contexts[row], 0] * lower[suffixes[row]]


def _look_up(located: ndarray, by_order: list[ndarray]) -> ndarray:
    """Return each located word's probability, from the longest n-gram that ends in it."""
    probabilities = np.empty(located.shape[1])
    for rows, row_probabilities in zip(located, by_order):
        probabilities[rows != NO_ROW] = row_probabilities[rows[rows != NO_ROW]]
    return probabilities


def _best_weight(first: ndarray, second: ndarray) -> float:
    """Find the first text's weight by expectation maximisation."""
    weight = 0.5
    for _ in range(100 if len(first) else 0):
        weight = float(np.mean(weight * first / (weight * first + (1 - weight) * second)))
    return weight


def _fit(located: ndarray, probabilities: ndarray, is_kept: ndarray) -> Fit | None:
    if not len(words := located[0]):
        return None
    is_known = is_kept[words] & (words != counting.UNKNOWN_NUMBER)
    perplexity = math.exp(-np.log(probabilities[is_known]).mean())
    return Fit(perplexity, int((words != counting.END_NUMBER).sum()), int((~is_known).sum()))


def _log10(values: ndarray) -> ndarray:
    """Return log10 of `values` in float32, overwriting `values`."""
    return np.log10(np.maximum(values, _TINY, out=values), out=values).astype(np.float32)
