"""Match a language model's words, or its smaller units, to what a run's tokens write."""

import collections
from collections.abc import Iterable, Mapping

from asr.decoding.lm.ngrams import NgramModel
from asr.decoding.vocabulary import Vocabulary
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.text import WORDSEP, Preprocessor, normalise
from asr.text.fitting import TextFitter
from asr.text.scripts import TAG

# A model that covers less of the training text than these shares is refused, or warned about.
_MIN_COVERAGE, _GOOD_COVERAGE = 0.2, 0.5
_PIECE_SHARE = 0.05  # In a model of pieces, more than this share starts with the separator.
# Other toolkits write these between the words of a character model.
_SEPARATORS = ("|", "<space>", "<sp>")


def writable_words(names: Iterable[str], tokenizer: Preprocessor) -> dict[str, str]:
    """Return the words that a run's tokens can write, keyed by their written form."""
    return _written_forms(((name, name) for name in names), tokenizer)


def match_vocabulary(
    lm: NgramModel,
    name: str,
    tokenizer: Preprocessor,
    counts: Mapping[str, int],
    closed: bool,
    segmented: bool,
) -> Vocabulary:
    """Match `lm` to the training words in `counts`. `segmented` says that they really are words."""
    is_letter_model = all(len(word) == 1 or TAG.fullmatch(word) for word in lm.words)
    separators = {WORDSEP, *(_SEPARATORS if is_letter_model else ())}
    is_piece_model = sum(word[:1] == WORDSEP for word in lm.words) > _PIECE_SHARE * len(lm.words)
    if not is_piece_model and separators.isdisjoint(lm.words) and (segmented or counts):
        word_counts = {tokenizer.reference(word): count for word, count in counts.items()}
        words, share = _match_case(lm, tokenizer, word_counts)
        if is_letter_model:  # They are words only if the training text has no longer ones.
            is_word_model = bool(word_counts) and all(len(word) == 1 for word in word_counts)
        else:
            is_word_model = segmented or share >= _GOOD_COVERAGE
        if is_word_model:
            missing = [word for word in word_counts if word not in words]
            _check_coverage(lm, name, share, missing, "words")
            return Vocabulary(words, lm, closed)

    letters: collections.Counter[str] = collections.Counter()
    for word, count in counts.items():
        letters.update(dict.fromkeys(tokenizer.reference(word), count))
    units, share = _match_case(lm, tokenizer, letters, as_units=True)
    covered = set("".join(units))
    missing = [letter for letter in letters if letter not in covered]
    _check_coverage(lm, name, share, missing, "characters")
    words = writable_words(tokenizer.lexicon or counts, tokenizer) if closed else {}
    return Vocabulary(words, lm, closed, units)


def _match_case(
    lm: NgramModel, tokenizer: Preprocessor, counts: Mapping[str, int], as_units: bool = False
) -> tuple[dict[str, str], float]:
    """Return the model's entries by written form, in the letter case that best covers `counts`.

    Also return the share covered. Without counts, that is the share of entries that can be written.
    """
    best: tuple[dict[str, str], float] = {}, 0.0
    tried: list[list[str]] = []
    # The first wins a tie, and a model that can write both cases mostly writes small letters.
    is_in_capitals = "".join(lm.words).isupper()
    for change_case in (str.lower, str) if is_in_capitals else (str, str.lower, str.upper):
        if (changed := list(map(change_case, lm.words))) in tried:
            continue
        tried.append(changed)
        forms = _written_forms(zip(changed, lm.words), tokenizer, as_units)
        covered = set("".join(forms)) if as_units else forms.keys()
        share = len(forms) / max(len(lm.words), 1)
        if counts:
            share = sum(counts[key] for key in counts if key in covered) / sum(counts.values())
        best = max(best, (forms, share), key=lambda pair: pair[1])
    return best


def _check_coverage(lm: NgramModel, name: str, share: float, missing: list[str], kind: str) -> None:
    coverage = (
        f"it has {share:.0%} of the training text's {kind}, and lacks {shortlist(missing)}"
        if missing
        else f"the run's tokens can write {share:.0%} of them"
    )
    if share < _MIN_COVERAGE:
        raise InputError(
            f"The words of {name} ({shortlist(lm.words)}) do not match the run's: {coverage}. Give "
            "a model of the same language, or make one with asr.lm."
        )
    if share < _GOOD_COVERAGE:
        log.warning(f"The words of {name} hardly match the run's: {coverage}.")


def _written_forms(
    pairs: Iterable[tuple[str, str]], tokenizer: Preprocessor, as_units: bool = False
) -> dict[str, str]:
    fitter = TextFitter(tokenizer)
    forms: dict[str, str] = {}
    for word, name in pairs:
        opening = WORDSEP if as_units and (word[:1] == WORDSEP or name in _SEPARATORS) else ""
        letters = "" if opening and name in _SEPARATORS else word
        letters = fitter.written(normalise(letters, tokenizer.text_config))
        written = opening + letters
        is_writable = written and " " not in letters and not fitter.lacking(letters)
        # A word that needed no change wins over one that normalises to the same.
        if is_writable and (written not in forms or written == name):
            forms[written] = name
    return forms
