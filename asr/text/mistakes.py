"""Error analysis: align words, and sum their errors by kind, speaker and duration."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

Pair = tuple[str | None, str | None]  # A reference's word and the hypothesis's; None for a gap.
Row = dict[str, Any]  # With id, reference, hypothesis, speaker and seconds.

_RESAMPLES = 2000
_DURATION_BOUNDS = (0, 1, 2, 4, 8, 16, 32, math.inf)
_CONFUSIONS = 20


def align(reference: str, hypothesis: str) -> list[Pair]:
    """A cheapest alignment of the words. Among equals it is the one that jiwer counts."""
    said, heard = reference.split(), hypothesis.split()
    numbers = {word: number for number, word in enumerate(dict.fromkeys(said + heard))}
    pairs: list[Pair] = []
    for edit in Levenshtein.opcodes([numbers[w] for w in said], [numbers[w] for w in heard]):
        old, new = said[edit.src_start : edit.src_end], heard[edit.dest_start : edit.dest_end]
        pairs += itertools.zip_longest(old, new)
    return pairs


def kinds(pairs: Sequence[Pair]) -> dict[str, int]:
    deletions, insertions = (sum(pair[side] is None for pair in pairs) for side in (1, 0))
    wrong = sum(said != heard for said, heard in pairs)
    return {
        "substitutions": wrong - deletions - insertions,
        "deletions": deletions,
        "insertions": insertions,
    }


def interval(errors: Sequence[int], words: Sequence[int]) -> list[float]:
    """The 95% interval of the WER, from resampling utterances (Bisani and Ney, 2004)."""
    counts, rng = np.array([errors, words]), np.random.RandomState(0)
    draws = (counts[:, rng.randint(len(errors), size=len(errors))] for _ in range(_RESAMPLES))
    rates = [100 * wrong / max(total, 1) for wrong, total in (each.sum(1) for each in draws)]
    return np.percentile(rates, [2.5, 97.5]).tolist()


def worst(rows: Sequence[Row], count: int) -> list[Row]:
    """The rows with the most word errors, each with its `errors` and `alignment`."""
    ranked = sorted(rows, key=_errors, reverse=True)[:count]
    return [
        row | {"errors": _errors(row), "alignment": align(row["reference"], row["hypothesis"])}
        for row in ranked
        if _errors(row)
    ]


def analyse(rows: Sequence[Row], num_worst: int) -> dict[str, Any]:
    pairs = [pair for row in rows for pair in align(row["reference"], row["hypothesis"])]
    confusions = collections.Counter(pair for pair in pairs if pair[0] != pair[1])
    by_speaker = collections.defaultdict(list)
    for row in rows:
        by_speaker[row["speaker"]].append(row)
    by_duration = {
        f"{low}-{high} s" if high < math.inf else f"over {low} s": [
            row for row in rows if row["seconds"] is not None and low <= row["seconds"] < high
        ]
        for low, high in itertools.pairwise(_DURATION_BOUNDS)
    }
    return {
        **_totals(rows),
        **kinds(pairs),
        "wer_interval": interval([*map(_errors, rows)], [*map(_words, rows)]),
        "by_speaker": {name: _totals(own) for name, own in sorted(by_speaker.items()) if name},
        "by_duration": {name: _totals(own) for name, own in by_duration.items() if own},
        "confusions": [
            {"reference": said, "hypothesis": heard, "count": count}
            for (said, heard), count in confusions.most_common(_CONFUSIONS)
        ],
        "worst": worst(rows, num_worst),
    }


def _totals(rows: Sequence[Row]) -> dict[str, float]:
    errors, words = sum(map(_errors, rows)), sum(map(_words, rows))
    rate = 100 * errors / max(words, 1)
    return {"wer": rate, "utterances": len(rows), "words": words, "word_errors": errors}


def _words(row: Row) -> int:
    return len(row["reference"].split())


def _errors(row: Row) -> int:
    return Levenshtein.distance(row["reference"].split(), row["hypothesis"].split())
