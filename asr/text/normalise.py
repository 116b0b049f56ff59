"""Bring a transcript into the one form that training and scoring use.

docs/data.md gives the rules, and says how those of version 1 differ.
"""

import functools
import re
import unicodedata

from asr.config import TextConfig
from asr.text.scripts import TAG, is_spaceless, joins_without_space

WORDSEP = "▁"
# A token for one byte of a character writes this private code point, plus that byte.
FIRST_BYTE = 0x10FE00
_BYTES = re.compile(f"[{chr(FIRST_BYTE)}-{chr(FIRST_BYTE + 255)}]+")

# Controls, soft hyphens, zero-width spaces, marks of direction, and variation selectors.
INVISIBLE = re.compile(
    "[\x01-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u200b\u200e\u200f\u202a-\u202e"
    "\u2060-\u206f\ufe00-\ufe0f\ufeff\ufff9-\ufffb\U000e0000-\U000e01ef]"
)
_JOINERS = re.compile("[\u200c\u200d]+")
# Arabic, the Indic scripts, Myanmar, Khmer and Mongolian, where a joiner changes the spelling.
_SPELLED_WITH_JOINERS = re.compile("[\u0620-\u0dff\u1000-\u109f\u1780-\u18af]")
_VIRAMA = 9  # Its combining class.

_LANGUAGES_WITH_DOTLESS_I = {"tr", "tur", "az", "aze", "crh", "gag", "tt", "tat"}

_NOT_ALPHANUMERIC = re.compile(r"[^\w\s]|_")
# What a mark becomes between two letters: apostrophes, Catalan's dot, Hebrew's gershayim, and the
# Armenian marks of intonation, which stand inside the stressed word.
_INSIDE_A_WORD = {
    **dict.fromkeys("'’‘՚", "'"),
    **dict.fromkeys("·‧", "·"),
    "״": "״",
    **dict.fromkeys("՛՜՞", ""),
}
_AFTER_A_LETTER = "׳་"  # Hebrew's geresh, and the dot that ends a Tibetan syllable.
_HEBREW = re.compile("[\u05d0-\u05ea]")


def normalise(text: str, config: TextConfig) -> str:
    """Apply the text rules, and return words separated by single spaces."""
    if config.version > 1:
        text = without_invisible(text)
    text = unicode_form(text, config)
    if config.fold_case:
        text = unicode_form(lower(text, config), config)
    if config.tags == "letters" or not TAG.search(text):
        return as_words(_without_punctuation(text, config))
    if config.tags == "drop":
        return as_words(_without_punctuation(TAG.sub(_gap, text), config))
    parts = TAG.split(text)
    parts[0::2] = [_without_punctuation(part, config) for part in parts[0::2]]
    parts[1::2] = [tag.replace(" ", "_") for tag in parts[1::2]]
    return as_words("".join(parts))


def unicode_form(text: str, config: TextConfig) -> str:
    if config.unicode_form == "none" or text.isascii():
        return text
    return unicodedata.normalize(config.unicode_form, text)


def lower(text: str, config: TextConfig) -> str:
    if config.version == 1:
        return text.casefold()
    # Python would keep the dot of İ as a character of its own.
    text = text.replace("İ", "i").replace("I\u0307", "i")
    if config.language_code in _LANGUAGES_WITH_DOTLESS_I:
        text = re.sub("I(?![\u0300-\u036f])", "ı", text)
    return text.lower()


def without_invisible(text: str) -> str:
    if text.isascii() and text.isprintable():
        return text
    return _JOINERS.sub(_joiner_if_spelled, INVISIBLE.sub("", text))


def as_words(text: str, wordsep: str = WORDSEP) -> str:
    return " ".join(text.replace(wordsep, " ").split())


def written_words(letters: str) -> str:
    """Turn the letters of joined tokens into words separated by single spaces."""
    return as_words(_BYTES.sub(_decoded, letters))


def _decoded(match: re.Match[str]) -> str:
    return bytes(ord(letter) - FIRST_BYTE for letter in match[0]).decode(errors="replace")


def _neighbours(match: re.Match[str]) -> tuple[str, str]:
    text = match.string
    return text[match.start() - 1 : match.start()], text[match.end() : match.end() + 1]


def _joiner_if_spelled(match: re.Match[str]) -> str:
    before, after = _neighbours(match)
    if not _SPELLED_WITH_JOINERS.match(before):
        return ""
    ends_a_word_visibly = unicodedata.combining(before) == _VIRAMA or match[0][0] == "\u200d"
    return match[0][0] if _is_letter(after) or ends_a_word_visibly else ""


def _gap(match: re.Match[str]) -> str:
    """Return a space in scripts that use them, or "yes[noise]no" would become one word."""
    return "" if joins_without_space(*_neighbours(match)) else " "


def _without_punctuation(text: str, config: TextConfig) -> str:
    if not config.remove_punctuation:
        return text
    replace = _replace_mark_in_version_1 if config.version == 1 else _replace_mark
    return _NOT_ALPHANUMERIC.sub(replace, text)


def _replace_mark(match: re.Match[str]) -> str:
    mark, (before, after) = match[0], _neighbours(match)
    if not is_punctuation(mark) or (mark in _AFTER_A_LETTER and _is_letter(before)):
        return mark
    if _is_letter(before) and after.isalpha() and not is_spaceless(before):
        if mark == '"' and _HEBREW.match(before) and _HEBREW.match(after):
            return "״"  # Gershayim is usually typed as a quotation mark.
        return _INSIDE_A_WORD.get(mark, " ")
    return "" if joins_without_space(*_letters_around(match)) else " "


def _letters_around(match: re.Match[str]) -> tuple[str, str]:
    """Return the characters on each side of the run of punctuation that this mark is in."""
    text, start, end = match.string, match.start(), match.end()
    while start and is_punctuation(text[start - 1]):
        start -= 1
    while end < len(text) and is_punctuation(text[end]):
        end += 1
    return text[start - 1 : start], text[end : end + 1]


def _replace_mark_in_version_1(match: re.Match[str]) -> str:
    mark, (before, after) = match[0], _neighbours(match)
    if mark in "'’" and before.isalpha() and after.isalpha():
        return "'"
    return " " if is_punctuation(mark) else mark


def _is_letter(character: str) -> bool:
    """Return True for a letter, a vowel sign or an accent."""
    return bool(character) and unicodedata.category(character)[0] in "LM"


@functools.cache
def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
