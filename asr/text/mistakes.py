"""Analyse errors: align words or characters, and sum the errors by kind, speaker and duration."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr.text.counts import ErrorCounts
from asr.text.scripts import has_words, units_of
from asr.text.significance import shapes_of_draws

# A pair is a reference word and a hypothesis word, with None for a gap.
AlignedPair = tuple[str | None, str | None]
Row = dict[str, Any]  # Its keys are id, reference, hypothesis, speaker and seconds.
Splitter = Callable[[str], list[str]]
Rewrite = Callable[[str], str]

SPLITTERS: dict[str, Splitter] = {"wer": str.split, "cer": list}

_RESAMPLES = 2000
_DURATION_BOUNDS = (0, 1, 2, 4, 8, 16, 32, math.inf)
_CONFUSIONS = 20
_NUMBER, _MOST_NUMBERS = re.compile(r"-?\d+(\.\d+)?"), 12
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


def right_words(reference: str, hypothesis: str, rewrite: Rewrite = str) -> list[bool]:
    """Say which words of the hypothesis are right, once each word of both texts is rewritten.

    Rewriting may cut a word into several, which must then all be right.
    """
    said, heard = (list(map(rewrite, units_of(text))) for text in (reference, hypothesis))
    pairs = align(" ".join(said), " ".join(heard))
    verdicts = (new == old for old, new in pairs if new is not None)
    return [all([next(verdicts) for _ in word.split()]) for word in heard]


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
    rates: list[float] = []
    for shape in shapes_of_draws(_RESAMPLES, len(errors)):
        draws = rng.randint(len(errors), size=shape)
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
    by_speaker = _grouped(rows, [row["speaker"] for row in rows])
    by_column = {
        name: _grouped(rows, [row.get("columns", {}).get(name, "") for row in rows], in_ranges=True)
        for name in dict.fromkeys(name for row in rows for name in row.get("columns", ()))
    }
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
        "by_speaker": {name: _totals(group) for name, group in by_speaker.items() if name},
        "by_duration": {name: _totals(group) for name, group in by_duration.items() if group},
        "by_column": {
            column: {value: _totals(group) for value, group in groups.items()}
            for column, groups in by_column.items()
        },
        "confusions": confusions(rows, shown),
        "worst": worst(rows, num_worst, counted, shown),
    }


def _grouped(
    rows: Sequence[Row], values: list[str], in_ranges: bool = False
) -> dict[str, list[Row]]:
    """Group rows by their values. With `in_ranges`, many different numbers make four ranges."""
    names = {value: value for value in sorted(set(values))}
    numbers = [value for value in values if _NUMBER.fullmatch(value)]
    if in_ranges and len(set(numbers)) > _MOST_NUMBERS:
        numbers.sort(key=float)
        quarter_of = {value: 4 * place // len(numbers) for place, value in enumerate(numbers)}
        names = {value: value for value in names if value not in quarter_of}
        for _, quarter in itertools.groupby(quarter_of, quarter_of.get):
            members = list(quarter)
            names |= dict.fromkeys(members, " to ".join(dict.fromkeys([members[0], members[-1]])))
    groups: dict[str, list[Row]] = {name: [] for name in names.values()}
    for row, value in zip(rows, values):
        groups[names[value]].append(row)
    return groups


def intervals(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "wer_interval": interval(*_counts(rows, str.split)),
        "cer_interval": interval(*_counts(rows, list)),
    }


def hotword_error_rates(
    texts: Sequence[tuple[str, str]], lists: Iterable[Sequence[str]], rewrite: Rewrite = str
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
            listed, latest = (
                {word for phrase in phrases for word in split(rewrite(phrase))},
                phrases,
            )
        for expected, actual in align(rewrite(reference), rewrite(hypothesis), split):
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
