"""Cut a run of timed words into utterances, at its longest pauses and at the ends of sentences."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from asr.text.scripts import has_word_spaces
from asr.text.transcripts import Word, join_words

# A token's frames lie inside its sound, so an utterance takes in this much of each pause around it.
_MARGIN_SECONDS = 0.5
_LONGEST_PAUSE, _SHORT_SECONDS = 2.0, 4.0
_INSIDE_WORD = 100.0  # The cost of a cut inside a word.


class Cut(NamedTuple):
    words: slice
    start: float  # Seconds.
    end: float


def cut(
    words: Sequence[Word],
    continues: Sequence[bool],
    sentence_ends: Sequence[bool],
    bounds: tuple[float, float],
    longest: float,
) -> list[Cut]:
    """Return the cuts of least cost within `bounds`. Only a single word may exceed `longest`.

    No cut comes before a word that `continues` the one before it, unless `longest` forces that.
    """
    middles = [(one.end + other.start) / 2 for one, other in zip(words, words[1:])]  # noqa: RUF007
    limits = [bounds[0], *middles, bounds[1]]
    starts = [max(word.start - _MARGIN_SECONDS, at) for word, at in zip(words, limits)]
    ends = [min(word.end + _MARGIN_SECONDS, at) for word, at in zip(words, limits[1:])]
    pauses = [other.start - one.end for one, other in zip(words, words[1:])]  # noqa: RUF007
    openings = [0.0, *map(_cost_of_cutting, pauses, sentence_ends)]
    openings = [cost + _INSIDE_WORD * inside for cost, inside in zip(openings, continues)]
    costs, firsts = [0.0], [0]  # For the first n words: the least cost, and the last cut's start.
    short = min(_SHORT_SECONDS, longest)
    for last in range(len(words)):
        best, choice = math.inf, last
        for first in range(last, -1, -1):
            seconds = ends[last] - starts[first]
            if first < last and (seconds > longest or pauses[first] > _LONGEST_PAUSE):
                break
            cost = costs[first] + openings[first]
            if seconds < short:
                cost += 2 * (1 - seconds / short) ** 2
            if cost <= best:
                best, choice = cost, first
        costs.append(best)
        firsts.append(choice)
    cuts, end = [], len(words)
    while end:
        first = firsts[end]
        cuts.append(Cut(slice(first, end), round(starts[first], 3), round(ends[end - 1], 3)))
        end = first
    return cuts[::-1]


def inside_words(words: Sequence[Word], spaced: Sequence[bool]) -> list[bool]:
    """Flag the characters that continue a word, in an unspaced script whose text marks words."""
    marks_words = has_word_spaces(join_words(words, spaced))
    return [marks_words and not has_space for has_space in spaced]


def _cost_of_cutting(pause: float, ends_sentence: bool) -> float:
    """Price a cut: below 0 from a 0.5 s pause or at a sentence's end, steep with no pause."""
    return 0.75 - 1.5 * min(pause, 1) + 3 * math.exp(-max(pause, 0) / 0.08) - 1.25 * ends_sentence
