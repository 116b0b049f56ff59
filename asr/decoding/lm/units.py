"""Cut a normalised sentence into a language model's units: words, characters or pieces."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from asr.support.log import log
from asr.text import WORDSEP
from asr.text.scripts import has_words, letters_and_tags

Cutter = Callable[[str], list[str]]

_SAMPLE_SIZE = 1000


def detect_unit(texts: Iterable[str]) -> tuple[str, Iterator[str]]:
    """Return "words" if the first texts have any, else "characters", and all the texts, unread."""
    texts = iter(texts)
    sample = list(itertools.islice(texts, _SAMPLE_SIZE))
    if not (is_segmented := has_words(sample)):
        log.info(
            "This text has no words: its script is written without spaces. So the language model "
            "is of characters."
        )
    return "words" if is_segmented else "characters", itertools.chain(sample, texts)


def as_sentences(texts: Iterable[str]) -> Iterator[list[str]]:
    unit, texts = detect_unit(texts)
    return map(str.split if unit == "words" else characters, texts)


def characters(text: str) -> list[str]:
    return [WORDSEP if unit == " " else unit for unit in letters_and_tags(text)]


def into_pieces(pieces: Collection[str]) -> Cutter:
    """Return a cutter that takes the longest piece that fits, as the search does in a word."""
    known, longest = set(pieces), max(map(len, pieces))

    @functools.lru_cache(2**18)
    def cut_word(word: str) -> list[str]:
        word_pieces, start = [], 0
        while start < len(word):
            fitting = (word[start : start + size] for size in range(longest, 1, -1))
            word_pieces.append(next(filter(known.__contains__, fitting), word[start]))
            start += len(word_pieces[-1])
        return word_pieces

    return lambda text: [piece for word in text.split() for piece in cut_word(WORDSEP + word)]
