"""Match a language model's words, or its smaller units, to what a run's tokens write."""

import collections
from collections.abc import Iterable, Mapping

from asr.decoding.lm.ngrams import NgramModel
from asr.decoding.vocabulary import Vocabulary
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.text import WORDSEP, Preprocessor, normalise
from asr.text.fitting import TextFitter
from asr.text.tags import TAG

# Shares of the training text.
_LEAST_MATCH, _USUAL_MATCH = 0.2, 0.5
_PIECE_SHARE = 0.05  # More entries than this start with the separator, unless by accident.
# What other toolkits write between the words of a character model.
_SEPARATORS = ("|", "<space>", "<sp>")


def spellable(names: Iterable[str], preprocessor: Preprocessor) -> dict[str, str]:
    """The words that a run can write, by their written form."""
    return _written_forms(((name, name) for name in names), preprocessor)


def vocabulary_of(
    lm: NgramModel,
    name: str,
    preprocessor: Preprocessor,
    counts: Mapping[str, int],
    closed: bool,
    segmented: bool,
) -> Vocabulary:
    """`counts` are of the training words, and `segmented` says whether they really are words."""
    is_of_letters = all(len(word) == 1 or TAG.fullmatch(word) for word in lm.words)
    separators = {WORDSEP, *(_SEPARATORS if is_of_letters else ())}
    is_of_pieces = sum(word[:1] == WORDSEP for word in lm.words) > _PIECE_SHARE * len(lm.words)
    if not is_of_pieces and separators.isdisjoint(lm.words) and (segmented or counts):
        usual = {preprocessor.reference(word): count for word, count in counts.items()}
        words, share = _in_best_case(lm, preprocessor, usual)
        if is_of_letters:  # They are words only if the training text has no longer ones.
            is_of_words = bool(usual) and all(len(word) == 1 for word in usual)
        else:
            is_of_words = segmented or share >= _USUAL_MATCH
        if is_of_words:
            _check(lm, name, share, [word for word in usual if word not in words], "words")
            return Vocabulary(words, lm, closed)

    letters: collections.Counter[str] = collections.Counter()
    for word, count in counts.items():
        letters.update(dict.fromkeys(preprocessor.reference(word), count))
    units, share = _in_best_case(lm, preprocessor, letters, as_units=True)
    covered = set("".join(units))
    _check(lm, name, share, [letter for letter in letters if letter not in covered], "characters")
    words = spellable(preprocessor.lexicon or counts, preprocessor) if closed else {}
    return Vocabulary(words, lm, closed, units)


def _in_best_case(
    lm: NgramModel, preprocessor: Preprocessor, usual: Mapping[str, int], as_units: bool = False
) -> tuple[dict[str, str], float]:
    """The model's entries by their written form, and their share of `usual`.

    Without such counts, it is the share of the entries that the tokens can write.
    """
    best: tuple[dict[str, str], float] = {}, 0.0
    tried: list[list[str]] = []
    for change in (str, str.lower, str.upper):
        if (changed := list(map(change, lm.words))) in tried:
            continue
        tried.append(changed)
        found = _written_forms(zip(changed, lm.words), preprocessor, as_units)
        covered = set("".join(found)) if as_units else found.keys()
        share = len(found) / max(len(lm.words), 1)
        if usual:
            share = sum(usual[key] for key in usual if key in covered) / sum(usual.values())
        best = max(best, (found, share), key=lambda pair: pair[1])
    return best


def _check(lm: NgramModel, name: str, share: float, missing: list[str], kind: str) -> None:
    found = (
        f"it has {share:.0%} of the training text's {kind}, and lacks {shortlist(missing)}"
        if missing
        else f"the run's tokens can write {share:.0%} of them"
    )
    if share < _LEAST_MATCH:
        raise InputError(
            f"The words of {name} ({shortlist(lm.words)}) do not match the run's: {found}. Give a "
            "model of the same language, or make one with asr.lm."
        )
    if share < _USUAL_MATCH:
        log.warning(f"The words of {name} hardly match the run's: {found}.")


def _written_forms(
    pairs: Iterable[tuple[str, str]], preprocessor: Preprocessor, as_units: bool = False
) -> dict[str, str]:
    fitter = TextFitter(preprocessor)
    forms: dict[str, str] = {}
    for word, name in pairs:
        opening = WORDSEP if as_units and (word[:1] == WORDSEP or name in _SEPARATORS) else ""
        letters = "" if opening and name in _SEPARATORS else word
        letters = fitter.written(normalise(letters, preprocessor.text_config))
        written = opening + letters
        is_writable = written and " " not in letters and not fitter.lacking(letters)
        # A word that needed no change wins over one that normalises to the same.
        if is_writable and (written not in forms or written == name):
            forms[written] = name
    return forms
