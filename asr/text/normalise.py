"""The one form that a transcript takes, in training and in scoring."""

import functools
import re
import unicodedata

from asr.config import TextConfig

WORDSEP = "▁"

_NOT_ALPHANUMERIC = re.compile(r"[^\w\s]|_")


def normalise(text: str, config: TextConfig) -> str:
    """Words parted by single spaces."""
    text = unicode_form(text, config)
    if config.fold_case:
        text = unicode_form(text.casefold(), config)
    if config.remove_punctuation:
        text = _NOT_ALPHANUMERIC.sub(_without_punctuation, text)
    return as_words(text)


def unicode_form(text: str, config: TextConfig) -> str:
    if config.unicode_form == "none" or text.isascii():
        return text
    return unicodedata.normalize(config.unicode_form, text)


def as_words(text: str, wordsep: str = WORDSEP) -> str:
    return " ".join(text.replace(wordsep, " ").split())


def _without_punctuation(match: re.Match[str]) -> str:
    mark, text, at = match[0], match.string, match.start()
    if mark in "'’" and text[at - 1 : at].isalpha() and text[at + 1 : at + 2].isalpha():
        return "'"
    # A space rather than nothing, or "well-known" and "yes,no" would each become one word.
    return " " if _is_punctuation(mark) else mark


@functools.cache
def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
