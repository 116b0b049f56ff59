"""Rewrite outside text so that a run's tokens can spell it."""

import re

from asr.text.normalise import WORDSEP, as_words, is_punctuation, lower, normalise
from asr.text.preprocessor import APOSTROPHES, Preprocessor
from asr.text.scripts import TAG

# An apostrophe that is not between two letters may be a quotation mark.
_INNER_APOSTROPHE = re.compile(rf"(?<=\w)[{APOSTROPHES}](?=\w)")


class TextFitter:
    """Apply the run's normalisation, then change only the characters that the run cannot write.

    A letter takes the run's case, and punctuation is dropped. A run that trained on text which was
    already in capitals and unpunctuated has no setting that says so.
    """

    def __init__(self, tokenizer: Preprocessor) -> None:
        self._tokenizer = tokenizer
        self._tags = {token for token in tokenizer.tokens if TAG.fullmatch(token)}
        self._letters = set("".join(set(tokenizer.tokens) - self._tags)) - {WORDSEP}
        lexicon = tokenizer.lexicon
        self._alphabet = set("".join(lexicon)) if lexicon else self._letters
        self.recased: set[str] = set()  # What `fit` has changed so far.
        self.dropped: set[str] = set()
        self._seen = {" ", *self._alphabet}
        self._table: dict[int, str] = {}

    def fit(self, text: str) -> str:
        text = normalise(text, self._tokenizer.text_config)
        if self._tokenizer.spells_anything or (self._seen.issuperset(text) and not self._table):
            return text
        text = _INNER_APOSTROPHE.sub(lambda mark: self._tokenizer.unify_apostrophes(mark[0]), text)
        parts = TAG.split(text)
        parts[::2] = map(self._translate, parts[::2])
        return as_words("".join(parts))

    def written(self, text: str) -> str:
        """Return what the run's tokens spell for a normalised text."""
        return self._tokenizer.reference(text)

    def lacking(self, written: str) -> list[str]:
        """Return the characters of a written text that no token has."""
        if self._tokenizer.spells_anything or self._letters.issuperset(written):
            return []
        rest = "".join(part for part in TAG.split(written) if part not in self._tags)
        return [letter for letter in dict.fromkeys(rest) if letter not in self._letters | {" "}]

    def _translate(self, text: str) -> str:
        for character in set(text) - self._seen:
            self._seen.add(character)
            if (other := self._stand_in(character)) != character:
                self._table[ord(character)] = other
                (self.dropped if other == " " else self.recased).add(character)
        return text.translate(self._table)

    def _stand_in(self, character: str) -> str:
        tokenizer = self._tokenizer
        if character in tokenizer.aliases and not tokenizer.lexicon:
            return tokenizer.aliases[character]
        if is_punctuation(character):
            return " "
        forms = lower(character, tokenizer.text_config), character.upper()
        return next(filter(self._alphabet.issuperset, forms), character)
