"""Cut a normalised sentence into a language model's units: words, characters or pieces."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from asr.support.log import log
from asr.text import WORDSEP
from asr.text.scripts import has_words
from asr.text.tags import letters_and_tags

Cutter = Callable[[str], list[str]]

_TEXTS_LOOKED_AT = 1000


def usual_unit(texts: Iterable[str]) -> tuple[str, Iterator[str]]:
    """Words if the first texts have any, else characters; and the texts, none of them used up."""
    texts = iter(texts)
    sample = list(itertools.islice(texts, _TEXTS_LOOKED_AT))
    if not (is_segmented := has_words(sample)):
        log.info(
            "This text has no words: its script is written without spaces. So the language model "
            "is of characters."
        )
    return "words" if is_segmented else "characters", itertools.chain(sample, texts)


def as_sentences(texts: Iterable[str]) -> Iterator[list[str]]:
    unit, texts = usual_unit(texts)
    return map(str.split if unit == "words" else characters, texts)


def characters(text: str) -> list[str]:
    return [WORDSEP if unit == " " else unit for unit in letters_and_tags(text)]


def into_pieces(pieces: Collection[str]) -> Cutter:
    """Each time the longest piece that fits, since that is how the search reads a word."""
    known, longest = set(pieces), max(map(len, pieces))

    @functools.lru_cache(2**18)
    def cut_word(word: str) -> list[str]:
        found, start = [], 0
        while start < len(word):
            fitting = (word[start : start + size] for size in range(longest, 1, -1))
            found.append(next(filter(known.__contains__, fitting), word[start]))
            start += len(found[-1])
        return found

    return lambda text: [piece for word in text.split() for piece in cut_word(WORDSEP + word)]
