"""A text that a recording is known to say, as words that a run can look for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from asr.support.errors import InputError
from asr.text.fitting import TextFitter
from asr.text.normalise import WORDSEP, lower, normalise
from asr.text.preprocessor import Preprocessor
from asr.text.scripts import TAG, joins_without_space, split_units

_TOKEN = re.compile(rf"((?:{TAG.pattern}|\S)+)(\s*)")
_FULL_STOP = re.compile(r"[.!?…。！？؟۔।॥።։។။][\"'”’»)\]」』]*$")
_SAID_SIGNS = "%‰&@#§"
_WORDS_A_STOP = 100  # In a text with fewer stops than this gives, a line is a sentence.


class KnownWord(NamedTuple):
    """In a script without spaces it is a character with its marks."""

    text: str  # As the run would write it.
    original: str  # As the text has it, with the marks and space after it. It may be empty.
    spaced: bool  # Whether a space comes before it.
    ends_sentence: bool
    is_spellable: bool


def known_words(text: str, tokenizer: Preprocessor) -> list[KnownWord]:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise InputError("The text holds bytes that are not UTF-8. Convert it with iconv.")
    tokens = [(match[1], match[3]) for match in _TOKEN.finditer(text)]
    has_stops = _WORDS_A_STOP * sum(bool(_FULL_STOP.search(t)) for t, _ in tokens) > len(tokens)
    pieces = list(_pieces(tokens))
    forms = _forms({piece for piece, _ in pieces}, tokenizer)
    has_spaces = WORDSEP in tokenizer.producible
    words: list[KnownWord] = []
    waiting, spaced = "", True
    for piece, after in pieces:
        ends_sentence = bool(_FULL_STOP.search(piece)) or after.count("\n") > has_stops
        original, own = piece + (after and " "), forms[piece]
        for place, (form, is_spellable) in enumerate(own):
            runs_on = bool(words) and not has_spaces and joins_without_space(words[-1].text, form)
            has_space = (spaced or place > 0) and not runs_on
            words.append(KnownWord(form, "", has_space, False, is_spellable))
            spaced = False
        waiting += original  # Punctuation alone goes with the word before it, if there is one.
        if words:
            words[-1], waiting = words[-1]._replace(original=words[-1].original + waiting), ""
        if words and ends_sentence:
            words[-1] = words[-1]._replace(ends_sentence=True)
        spaced |= bool(after)
    return words


def _pieces(tokens: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Each word or unit, and the space after it."""
    for token, after in tokens:
        *inner, last = [token] if TAG.fullmatch(token) else split_units(token)
        yield from ((unit, "") for unit in inner)
        yield last, after


def _forms(pieces: set[str], tokenizer: Preprocessor) -> dict[str, list[tuple[str, bool]]]:
    """The words that each piece becomes, and whether the run can spell them."""
    config, fitter = tokenizer.text_config, TextFitter(tokenizer)

    def is_spellable(word: str) -> bool:
        return set(tokenizer.unknown(word)) <= {WORDSEP}

    plain = {piece: normalise(piece, config) for piece in pieces}
    small = {piece: lower(text, config) for piece, text in plain.items()}
    for written in (plain, small):
        if all(map(is_spellable, " ".join(written.values()).split())):
            break
    else:
        written = {piece: fitter.fit(piece) for piece in pieces}
    forms = {}
    for piece, text in written.items():
        words = [(match[1], is_spellable(match[1])) for match in _TOKEN.finditer(text)]
        # A sign such as % is said as a word, and so must not vanish as punctuation does.
        is_said = any(sign in piece and sign not in text for sign in _SAID_SIGNS)
        forms[piece] = [(piece, False)] if is_said else words
    return forms
