"""Find the marks that end sentences and clauses."""

import itertools
import re
from collections.abc import Sequence

from asr.text.transcripts import Word

_CLOSING = "[\"'”“’‘»«›‹)\\]」』]*$"
FULL_STOP = re.compile(f"[.!?…。！？؟۔।॥።։។။]{_CLOSING}")
CLAUSE_MARK = re.compile(f"[,;:–—，、；：،؛፣၊]{_CLOSING}")
# An initial, an ordinal, a word with inner stops as in `z.B.`, or one without a vowel as in `Dr.`.
_ABBREVIATION = re.compile(
    r"(?:[A-ZÀ-ÞĀ-ſΑ-ΩА-Я]|\d+|(?:\w{1,2}\.)+\w{1,2}|[b-df-hj-np-tv-xzB-DF-HJ-NP-TV-XZ]{2,4}|Prof)\."
)
_SURE_PAUSE_SECONDS = 0.5  # Before such a pause, even an abbreviation's stop ends a sentence.


def sentence_ends(words: Sequence[Word]) -> list[bool]:
    """Flag each word that ends a sentence, by its mark and by the word and the pause after it."""
    has_capitals = any(word.word[:1].isupper() for word in words)

    def ends(word: Word, following: Word | None) -> bool:
        if not FULL_STOP.search(word.word):
            return False
        if not following or following.start - word.end >= _SURE_PAUSE_SECONDS:
            return True
        goes_on = has_capitals and word.word.endswith(".") and following.word[:1].islower()
        return not (goes_on or _ABBREVIATION.fullmatch(word.word))

    return list(itertools.starmap(ends, itertools.zip_longest(words, words[1:])))
