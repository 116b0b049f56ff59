"""Split a recording's known text into words that a run can search for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from asr.support.errors import InputError
from asr.text.fitting import TextFitter
from asr.text.normalise import WORDSEP, lower, normalise
from asr.text.preprocessor import Preprocessor
from asr.text.scripts import TAG, joins_without_space, split_units
from asr.text.sentences import FULL_STOP

_TOKEN = re.compile(rf"((?:{TAG.pattern}|\S)+)(\s*)")
_SPOKEN_SIGNS = "%‰&@#§"
_WORDS_PER_STOP = 100  # With more words than this per full stop, each line is a sentence.


class KnownWord(NamedTuple):
    """A word of a known text is, in a script without spaces, a character with its marks."""

    text: str  # As the run would write it.
    original: str  # As the text has it, with the marks and space after it. It may be empty.
    spaced: bool  # True if a space comes before the word.
    ends_sentence: bool
    is_spellable: bool


def known_words(text: str, tokenizer: Preprocessor) -> list[KnownWord]:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise InputError("The text holds bytes that are not UTF-8. Convert it with iconv.")
    tokens = [(match[1], match[3]) for match in _TOKEN.finditer(text)]
    has_stops = _WORDS_PER_STOP * sum(bool(FULL_STOP.search(t)) for t, _ in tokens) > len(tokens)
    pieces = list(_pieces(tokens))
    forms = _forms({piece for piece, _ in pieces}, tokenizer)
    has_spaces = WORDSEP in tokenizer.producible
    words: list[KnownWord] = []
    waiting, spaced = "", True
    for piece, after in pieces:
        ends_sentence = bool(FULL_STOP.search(piece)) or after.count("\n") > has_stops
        for number, (form, is_spellable) in enumerate(forms[piece]):
            runs_on = bool(words) and not has_spaces and joins_without_space(words[-1].text, form)
            has_space = (spaced or number > 0) and not runs_on
            words.append(KnownWord(form, "", has_space, False, is_spellable))
            spaced = False
        waiting += piece + (after and " ")  # Lone punctuation joins the word before it, if any.
        if words:
            words[-1], waiting = words[-1]._replace(original=words[-1].original + waiting), ""
        if words and ends_sentence:
            words[-1] = words[-1]._replace(ends_sentence=True)
        spaced |= bool(after)
    return words


def _pieces(tokens: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Yield each word or unit, and the space after it."""
    for token, after in tokens:
        *inner, last = [token] if TAG.fullmatch(token) else split_units(token)
        yield from ((unit, "") for unit in inner)
        yield last, after


def _forms(pieces: set[str], tokenizer: Preprocessor) -> dict[str, list[tuple[str, bool]]]:
    """Map each piece to the words that it becomes, and whether the run can spell each."""
    config, fitter = tokenizer.text_config, TextFitter(tokenizer)

    def is_spellable(word: str) -> bool:
        return set(tokenizer.unknown(word)) <= {WORDSEP}

    normalised = {piece: normalise(piece, config) for piece in pieces}
    lowered = {piece: lower(text, config) for piece, text in normalised.items()}
    for written in (normalised, lowered):
        if all(map(is_spellable, " ".join(written.values()).split())):
            break
    else:
        written = {piece: fitter.fit(piece) for piece in pieces}
    forms = {}
    for piece, text in written.items():
        words = [(match[1], is_spellable(match[1])) for match in _TOKEN.finditer(text)]
        # A sign such as % is said as a word, and so must not vanish as punctuation does.
        is_said = any(sign in piece and sign not in text for sign in _SPOKEN_SIGNS)
        forms[piece] = [(piece, False)] if is_said else words
    return forms
