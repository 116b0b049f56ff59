"""What a beam search knows of words: which are allowed, and what each one scores."""

import math
from collections.abc import Hashable, Iterable, Mapping

from asr.decoding.lm.estimate import END, UNKNOWN
from asr.decoding.lm.models import LanguageModel
from asr.support.errors import InputError, shortlist
from asr.text import WORDSEP, Preprocessor, normalise

_LEAST_MATCH = 0.5


class Vocabulary:
    """`words` maps each word, as the tokens write it, to the language model's name for it."""

    def __init__(self, words: Mapping[str, str], lm: LanguageModel | None, closed: bool) -> None:
        self.words, self.lm, self.closed = words, lm, closed
        empty = lm.start(at_sentence_start=False) if lm else None
        self.unknown = lm.score(empty, UNKNOWN)[1] if lm else 0.0
        # The best score of a word that starts so. Without it, a hypothesis in the middle of a word
        # would outrank those whose words are already scored.
        self.lookahead: dict[str, float] = {}
        for written, name in words.items():
            score = lm.score(empty, name)[1] if lm else 0.0
            for size in range(1, len(written) + 1):
                if score > self.lookahead.get(written[:size], -math.inf):
                    self.lookahead[written[:size]] = score

    def start(self) -> Hashable:
        return self.lm.start() if self.lm else None

    def score(self, state: Hashable, written: str) -> tuple[Hashable, float]:
        return self.lm.score(state, self.words.get(written, UNKNOWN)) if self.lm else (None, 0.0)

    def finish(self, state: Hashable) -> float:
        return self.lm.score(state, END)[1] if self.lm else 0.0


def spellable(names: Iterable[str], preprocessor: Preprocessor) -> dict[str, str]:
    """The words that a run can write, by their written form."""
    return _written_forms(((name, name) for name in names), preprocessor)


def match_words(
    lm: LanguageModel, name: str, preprocessor: Preprocessor, counts: Mapping[str, int]
) -> dict[str, str]:
    """The model's words in the run's case and spelling. `counts` are of the training words."""
    cases = [
        _written_forms(((change(word), word) for word in lm.words), preprocessor)
        for change in (str, str.lower, str.upper)
    ]
    usual = {preprocessor.reference(word): count for word, count in counts.items()}

    def share(words: Mapping[str, str]) -> float:
        if not usual:
            return len(words) / max(len(lm.words), 1)
        return sum(count for word, count in usual.items() if word in words) / sum(usual.values())

    if share(words := max(cases, key=share)) < _LEAST_MATCH:
        missing = shortlist(word for word in usual if word not in words)
        found = (
            f"it has {share(words):.0%} of the training text's words, and lacks {missing}"
            if usual
            else f"the run's tokens can write {share(words):.0%} of them"
        )
        raise InputError(
            f"The words of {name} ({shortlist(lm.words)}) do not match the run's: {found}. Give a "
            "word-level model of the same language, or make one with asr.lm."
        )
    return words


def _written_forms(pairs: Iterable[tuple[str, str]], preprocessor: Preprocessor) -> dict[str, str]:
    letters = set("".join(preprocessor.tokens)) - {WORDSEP}
    forms: dict[str, str] = {}
    for word, name in pairs:
        written = preprocessor.reference(normalise(word, preprocessor.text_config))
        # A word that needed no change wins over one that normalises to the same.
        if written and letters.issuperset(written) and (written not in forms or written == name):
            forms[written] = name
    return forms
