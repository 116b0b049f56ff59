"""Handle scripts written without spaces, where short units stand in for words."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

# The group makes `split` give the tags too, at the odd places.
TAG = re.compile(r"(\[[^\s\[\]]+(?: [^\s\[\]]+){0,2}\]|<[^\s<>]+>|\{[^\s{}]+\})")
_SPACELESS = re.compile(
    "["
    "\u0e00-\u109f"  # Thai, Lao, Tibetan, Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3001-\u312f\u31a0-\u31ff\uff66-\uff9f"  # Kana, Bopomofo, and their punctuation
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
    "\uff01\uff0c\uff1a\uff1b\uff1f"  # Full-width punctuation
    "]"
)
_SPACELESS_STRETCH = re.compile(f"{_SPACELESS.pattern}(?: ?{_SPACELESS.pattern})*")
# Thai and Lao vowels that are written before their consonant, and Khmer's and Myanmar's signs that
# stack the next consonant below this one.
_JOINS_THE_NEXT = frozenset("เแโใไເແໂໃໄ\u17d2\u1039")
# Vowels that Unicode counts as letters, small kana, and the marks for length and voicing.
_JOINS_THE_LAST = frozenset("ะาำๅະາຳゃゅょぁぃぅぇぉャュョァィゥェォーﾞﾟ")
# Text that was cut into words has a space at more than this share of the joins between its units.
_SEGMENTED_SHARE = 0.25


def letters_and_tags(text: str) -> list[str]:
    units: list[str] = []
    for place, part in enumerate(TAG.split(text)):
        units += [part] if place % 2 else part
    return units


def is_spaceless(character: str) -> bool:
    return bool(_SPACELESS.match(character))


def joins_without_space(before: str, after: str) -> bool:
    """Return True if a script without spaces stands on both sides of a join."""
    return is_spaceless(before[-1:]) and is_spaceless(after[:1])


def needs_space(before: str, after: str) -> bool:
    """Return True if a space belongs between two texts that are joined.

    A space belongs unless a script without spaces stands on both sides, and the texts do not cut
    that script into words.
    """
    return not joins_without_space(before, after) or has_word_spaces(f"{before}\n{after}")


def has_word_spaces(text: str) -> bool:
    """Return True if spaces separate the words even where the text's script needs no spaces."""
    return has_words(_SPACELESS_STRETCH.findall(text))


def join_texts(texts: Iterable[str]) -> str:
    """Join transcripts, with a space wherever one belongs."""
    joined = ""
    for text in filter(None, texts):
        joined += f" {text}" if joined and needs_space(joined[-200:], text) else text
    return joined


def split_units(word: str) -> list[str]:
    """Split a spaceless script into characters with their marks. Other runs and tags stay whole."""
    if not _SPACELESS.search(word):
        return [word]
    units = []
    for index, part in enumerate(TAG.split(word)):
        inner = () if index % 2 else range(1, len(part))
        starts = [offset for offset in inner if _starts_a_unit(part[offset - 1], part[offset])]
        units += [part[start:end] for start, end in itertools.pairwise([0, *starts, len(part)])]
    return [unit for unit in units if unit]


def units_of(text: str) -> list[str]:
    return [unit for word in text.split() for unit in split_units(word)]


def has_words(texts: Iterable[str]) -> bool:
    """Return False if most of the text is in a script without spaces and is not cut into words."""
    spaceless_units = other_units = spaces = joins = 0
    for text in texts:
        units = units_of(text)
        count = sum(is_spaceless(unit[0]) for unit in units)
        spaceless_units += count
        other_units += len(units) - count
        spaces += text.count(" ")
        joins += max(len(units) - 1, 0)
    return spaceless_units <= other_units or spaces > _SEGMENTED_SHARE * joins


def _starts_a_unit(before: str, character: str) -> bool:
    if before in _JOINS_THE_NEXT or character in _JOINS_THE_LAST:
        return False
    category = unicodedata.category(character)
    if category[0] == "M" or category in ("Po", "Pe", "Pf"):
        return False
    return is_spaceless(before) or is_spaceless(character)
