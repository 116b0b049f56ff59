"""Estimate an n-gram model with interpolated, modified Kneser-Ney (Chen and Goodman, 1998)."""

import collections
import itertools
import math
from collections.abc import Iterable

from asr.support.errors import InputError
from asr.support.log import log
from asr.text.scripts import has_words

Ngram = tuple[str, ...]
NgramCounts = collections.Counter[Ngram]

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
# For counts of 1, 2 and more, where the text is too small to estimate them from.
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_TEXTS_LOOKED_AT = 1000


def estimate_arpa(texts: Iterable[str], order: int) -> str:
    """The model as ARPA text. All n-grams are held in memory."""
    texts = iter(texts)
    sample = list(itertools.islice(texts, _TEXTS_LOOKED_AT))
    if not has_words(sample):
        log.warning(
            "This text has no words: its script is written without spaces, so each sentence or "
            "phrase counts as one word, and the model will not help. Put spaces between its words."
        )
    levels = _adjusted_counts(itertools.chain(sample, texts), order)
    if len(levels[0]) < 2:
        raise InputError("The training text has no words to estimate a language model from.")
    levels[0].setdefault((UNKNOWN,), 0)
    probabilities: dict[Ngram, float] = {(): 1 / len(levels[0])}
    backoffs: dict[Ngram, float] = {}
    for counts in levels:
        discounts = (0.0, *_discounts(counts))
        totals: dict[Ngram, float] = collections.defaultdict(float)
        freed: dict[Ngram, float] = collections.defaultdict(float)
        for ngram, count in counts.items():
            totals[ngram[:-1]] += count
            freed[ngram[:-1]] += discounts[min(count, 3)]
        backoffs |= {context: freed[context] / totals[context] for context in totals}
        for ngram, count in counts.items():
            own = (count - discounts[min(count, 3)]) / totals[ngram[:-1]]
            probabilities[ngram] = own + backoffs[ngram[:-1]] * probabilities[ngram[1:]]

    levels[0][START,], probabilities[START,] = 0, 1e-99  # It is only ever a context.
    levels = [counts for counts in levels if counts]
    lines = ["\\data\\", *(f"ngram {n}={len(counts)}" for n, counts in enumerate(levels, 1))]
    for n, counts in enumerate(levels, 1):
        lines += ["", f"\\{n}-grams:"]
        for ngram in sorted(counts):
            backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
            lines.append(f"{math.log10(probabilities[ngram]):.6f}\t{' '.join(ngram)}{backoff}")
    return "\n".join([*lines, "", "\\end\\", ""])


def _adjusted_counts(texts: Iterable[str], order: int) -> list[NgramCounts]:
    """Below the highest order, an n-gram counts the different words that come before it."""
    levels: list[NgramCounts] = [collections.Counter() for _ in range(order)]
    for text in texts:
        words = (START, *(word for word in text.split() if word not in (START, END)), END)
        for end in range(2, len(words) + 1):
            ngram = words[max(end - order, 0) : end]  # Shorter only if nothing can come before it.
            levels[len(ngram) - 1][ngram] += 1
    for n in range(order - 1, 0, -1):
        levels[n - 1].update(ngram[1:] for ngram in levels[n])
    return levels


def _discounts(counts: NgramCounts) -> tuple[float, ...]:
    having = collections.Counter(counts.values())
    if not all(having[count] for count in (1, 2, 3, 4)):
        return _FALLBACK_DISCOUNTS
    base = having[1] / (having[1] + 2 * having[2])
    found = tuple(k - (k + 1) * base * having[k + 1] / having[k] for k in (1, 2, 3))
    return found if min(found) > 0 else _FALLBACK_DISCOUNTS
