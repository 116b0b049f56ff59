"""Analyse errors: align words or characters, and sum the errors by kind, speaker and duration."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr.text.counts import ErrorCounts
from asr.text.scripts import has_words, units_of

# A pair is a reference word and a hypothesis word, with None for a gap.
AlignedPair = tuple[str | None, str | None]
Row = dict[str, Any]  # Its keys are id, reference, hypothesis, speaker and seconds.
Splitter = Callable[[str], list[str]]

_RESAMPLES, _DRAWS_AT_ONCE = 2000, 100_000
_DURATION_BOUNDS = (0, 1, 2, 4, 8, 16, 32, math.inf)
_CONFUSIONS = 20
_TOTALS = ("wer", "cer", "utterances", "words", "word_errors", "characters", "character_errors")


def align(reference: str, hypothesis: str, split: Splitter = str.split) -> list[AlignedPair]:
    """Return a cheapest alignment of the words. Ties are broken as jiwer breaks them."""
    old, new = split(reference), split(hypothesis)
    pairs: list[AlignedPair] = []
    for edit in Levenshtein.opcodes(old, new):
        replaced = old[edit.src_start : edit.src_end]
        pairs += itertools.zip_longest(replaced, new[edit.dest_start : edit.dest_end])
    return pairs


def align_within_words(reference: str, hypothesis: str) -> list[list[AlignedPair]]:
    """Align the characters, in groups that end where both texts have a space."""
    pairs = align(reference, hypothesis, list)
    groups = itertools.groupby(pairs, key=lambda pair: pair == (" ", " "))
    return [list(group) for is_space, group in groups if not is_space]


def confusions(rows: Sequence[Row], split: Splitter) -> list[dict[str, Any]]:
    counts = collections.Counter(pair for pair in _pairs(rows, split) if pair[0] != pair[1])
    return [
        {"reference": old, "hypothesis": new, "count": count}
        for (old, new), count in counts.most_common(_CONFUSIONS)
    ]


def kinds(pairs: Sequence[AlignedPair]) -> dict[str, int]:
    deletions, insertions = (sum(pair[side] is None for pair in pairs) for side in (1, 0))
    wrong = sum(old != new for old, new in pairs)
    return {
        "substitutions": wrong - deletions - insertions,
        "deletions": deletions,
        "insertions": insertions,
    }


def interval(errors: Sequence[int], words: Sequence[int]) -> list[float]:
    """Return an error rate's 95% interval by resampling utterances (Bisani and Ney, 2004)."""
    counts, rng = np.array([errors, words]), np.random.RandomState(0)
    rows, rates = _DRAWS_AT_ONCE // (len(errors) + 1) + 1, list[float]()
    for done in range(0, _RESAMPLES, rows):
        draws = rng.randint(len(errors), size=(min(rows, _RESAMPLES - done), len(errors)))
        wrong, total = (row[draws].sum(1) for row in counts)
        rates += (100 * wrong / total.clip(min=1)).tolist()
    return np.percentile(rates, [2.5, 97.5]).tolist()


def choose_splitters(references: Iterable[str]) -> tuple[Splitter, Splitter]:
    """Return the splitters for counting and for showing errors: words, if the text has them."""
    return (str.split, str.split) if has_words(references) else (list, units_of)


def worst(rows: Sequence[Row], count: int, counted: Splitter, shown: Splitter) -> list[Row]:
    """Return the rows with the most errors, each with its `errors` and `alignment`."""
    ranked = sorted(rows, key=lambda row: _errors(row, counted), reverse=True)[:count]
    return [
        row | {"errors": errors, "alignment": align(row["reference"], row["hypothesis"], shown)}
        for row in ranked
        if (errors := _errors(row, counted))
    ]


def analyse(rows: Sequence[Row], num_worst: int) -> dict[str, Any]:
    counted, shown = choose_splitters(row["reference"] for row in rows)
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
        "headline": "cer" if counted is list else "wer",
        **_totals(rows),
        **kinds(_pairs(rows, counted)),
        **intervals(rows),
        "by_speaker": {name: _totals(group) for name, group in sorted(by_speaker.items()) if name},
        "by_duration": {name: _totals(group) for name, group in by_duration.items() if group},
        "confusions": confusions(rows, shown),
        "worst": worst(rows, num_worst, counted, shown),
    }


def intervals(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "wer_interval": interval(*_counts(rows, str.split)),
        "cer_interval": interval(*_counts(rows, list)),
    }


def hotword_error_rates(
    texts: Sequence[tuple[str, str]], lists: Iterable[Sequence[str]]
) -> dict[str, float | None]:
    """Compute B-WER and U-WER (Le et al., 2021). Each pair of texts has its own hotword list.

    B-WER is the errors on listed words, insertions of them too, over the listed words that were
    said. U-WER is the same for all other words.
    """
    _, split = choose_splitters(reference for reference, _ in texts)
    words, errors = collections.Counter[bool](), collections.Counter[bool]()
    listed: set[str] = set()
    latest = None
    for (reference, hypothesis), phrases in zip(texts, lists):
        if phrases is not latest:
            listed, latest = {word for phrase in phrases for word in split(phrase)}, phrases
        for expected, actual in align(reference, hypothesis, split):
            words[(expected or actual) in listed] += expected is not None
            errors[(expected or actual) in listed] += expected != actual
    return {
        "b_wer": 100 * errors[True] / words[True] if words[True] else None,
        "u_wer": 100 * errors[False] / words[False] if words[False] else None,
        "listed_words": words[True],
        "listed_word_errors": errors[True],
    }


def _pairs(rows: Sequence[Row], split: Splitter) -> list[AlignedPair]:
    return [pair for row in rows for pair in align(row["reference"], row["hypothesis"], split)]


def _totals(rows: Sequence[Row]) -> dict[str, float]:
    counts = ErrorCounts()
    for row in rows:
        counts.add_transcript(row["reference"], row["hypothesis"])
    summary = counts.summary()
    return {key: summary[key] for key in _TOTALS}


def _counts(rows: Sequence[Row], split: Splitter) -> tuple[list[int], list[int]]:
    """Return each row's number of errors, and the length of each row's reference."""
    return [_errors(row, split) for row in rows], [len(split(row["reference"])) for row in rows]


def _errors(row: Row, split: Splitter) -> int:
    return Levenshtein.distance(split(row["reference"]), split(row["hypothesis"]))
