"""Score transcripts without their case and punctuation, and tell when that is the fair score."""

import collections
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from asr.config import TextConfig
from asr.support.log import log_once
from asr.text.counts import ErrorCounts
from asr.text.normalise import as_words, is_punctuation, normalise
from asr.text.preprocessor import APOSTROPHES
from asr.text.scripts import TAG

KEY = "normalised"
_COUNTS = "cer", "wer", "utterances", "words", "word_errors", "characters", "character_errors"
_RARE = 0.001  # A kind of character that has a smaller share of the letters is an accident.


class Normaliser(NamedTuple):
    rules: str  # "english" or "plain"
    language: str | None
    apply: Callable[[str], str]


@functools.cache
def normaliser_for(language: str | None) -> Normaliser:
    """English gets the Open ASR leaderboard's rules, which also write numbers in one way."""
    plain = TextConfig(fold_case=True, remove_punctuation=True, tags="drop")
    plain = plain.model_copy(update={"language": language})
    if plain.language_code in ("en", "eng"):
        if importlib.util.find_spec("transformers"):
            module = importlib.import_module("transformers.models.whisper.english_normalizer")
            english, marks = module.EnglishTextNormalizer({}), dict.fromkeys(APOSTROPHES, "'")
            table = str.maketrans(marks)
            return Normaliser("english", language, lambda t: as_words(english(t.translate(table))))
        log_once(
            "Normalised scores leave numbers and contractions as they are, since the rules for "
            "English need the extra `transformers`."
        )
    return Normaliser("plain", language, functools.partial(normalise, config=plain))


def normalised_scores(
    texts: Iterable[tuple[str, str]], language: str | None, is_headline: bool
) -> dict[str, Any]:
    """Count the errors of each reference's hypothesis, once both are normalised."""
    normaliser, counts = normaliser_for(language), ErrorCounts()
    for pair in texts:
        counts.add_transcript(*map(normaliser.apply, pair))
    summary = counts.summary()
    basis = {"rules": normaliser.rules, "language": language, "is_headline": is_headline}
    return {key: summary[key] for key in _COUNTS} | basis


def is_headline(scores: Mapping[str, Any]) -> bool:
    return isinstance(part := scores.get(KEY), dict) and bool(part.get("is_headline"))


def headline_of(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scores, with the normalised rates in place of the others if those decide."""
    return {**scores, **({key: scores[KEY][key] for key in _COUNTS} if is_headline(scores) else {})}


def differ_in_style(first: Iterable[str], second: Iterable[str]) -> bool:
    """Say whether one side has capitals, small letters or punctuation, and the other has none."""
    styles = _style_of(first), _style_of(second)
    return None not in styles and styles[0] != styles[1]


def lacking_in(characters: Mapping[str, int], tokens: Iterable[str]) -> list[str]:
    """Name what these tokens can write, and a text with these counts of characters never has."""
    has = _style_of_counts(
        collections.Counter({c: n for c, n in characters.items() if len(c) == 1})
    )
    writes = _style_of(alphabet_of(tokens))
    if not (has and writes):
        return []
    has_case = has[0] and has[1] if has[0] or has[1] else True  # Some scripts have no case.
    lacks = {"case": writes[0] and not has_case, "punctuation": writes[2] and not has[2]}
    return [kind for kind, is_lacking in lacks.items() if is_lacking]


def alphabet_of(tokens: Iterable[str]) -> set[str]:
    return {letter for token in tokens for letter in TAG.sub("", token)}


def _style_of(texts: Iterable[str]) -> tuple[bool, ...] | None:
    return _style_of_counts(collections.Counter(TAG.sub("", "\n".join(texts))))


def _style_of_counts(counts: collections.Counter[str]) -> tuple[bool, ...] | None:
    for mark in f"{APOSTROPHES}-":  # These are part of the spelling of words.
        del counts[mark]
    letters, *kinds = (
        sum(count for character, count in counts.items() if is_of_kind(character))
        for is_of_kind in (str.isalpha, str.isupper, str.islower, is_punctuation)
    )
    return tuple(count > _RARE * letters for count in kinds) if letters else None
