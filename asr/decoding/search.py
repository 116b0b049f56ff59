"""What the beam searches share: their settings, their words, and their hotwords."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

from asr.config import DecodeConfig
from asr.decoding.hotwords import Automaton, HotwordLists, build_automaton
from asr.decoding.hypothesis import Hypothesis
from asr.decoding.text_scores import Rules, Weights
from asr.decoding.vocabulary import Vocabulary
from asr.text.normalise import WORDSEP, is_punctuation
from asr.text.normalised import alphabet_of
from asr.text.preprocessor import APOSTROPHES
from asr.text.scripts import TAG

_FEWEST_TOKENS = 32  # A step tries as many tokens as the beam is wide, but at least these.
_MOST_LETTERS = 100  # More tokens are pieces or the like, of which dozens are fairly likely.


class BeamSearch:
    has_weights = True  # If True, `--tune` can choose how much its scores of text count.

    def __init__(
        self, tokens: list[str], vocabulary: Vocabulary, config: DecodeConfig, segmented: bool
    ) -> None:
        """Pass `segmented` if spaces divide the run's text into words."""
        self.tokens, self.vocabulary = tokens, vocabulary
        self.config, self.segmented = config, segmented
        self.hotwords: HotwordLists = {}
        self._shared_hotwords = self._no_hotwords = build_automaton([], segmented)
        self._spell_tokens()

    def best_hypotheses(
        self, greedy: Sequence[Hypothesis], ids: Sequence[str | None]
    ) -> Iterator[Hypothesis]:
        """Search the scores or the states that each greedy hypothesis carries."""
        raise NotImplementedError

    def best_texts(self, greedy: Sequence[Hypothesis], ids: Sequence[str | None]) -> Iterator[str]:
        return (hypothesis.nbest[0][0] for hypothesis in self.best_hypotheses(greedy, ids))

    def with_settings(self, **settings: float) -> Self:
        changed = copy.copy(self)
        changed.config = self.config.model_copy(update=settings)
        return changed

    def with_hotwords(self, lists: HotwordLists) -> Self:
        changed = copy.copy(self)
        changed.hotwords = lists
        changed._spell_tokens()
        changed._shared_hotwords = changed._automaton(lists.get(None, []))
        return changed

    def hotwords_for(self, name: str) -> list[str]:
        """Return the hotwords of the utterance with this id, or else those shared by all."""
        return self.hotwords.get(name, self.hotwords.get(None, []))

    @property
    def needs_lm(self) -> bool:
        """True if the search could give other results without its language model."""
        config, vocabulary = self.config, self.vocabulary
        counts_lm_units = bool(config.word_score) and not vocabulary.scores_words
        return bool(vocabulary.lm and (config.lm_weight or vocabulary.closed or counts_lm_units))

    def rules_for(self, name: str | None) -> Rules:
        """Return what scores an utterance's text. `name` is its id, if it may have own hotwords."""
        hotwords, weights = self._shared_hotwords, Weights.of(self.config)
        if not self.config.hotword_score:
            hotwords = self._no_hotwords
        elif name is not None and name in self.hotwords:
            hotwords = self._automaton(self.hotwords[name])
        if len(hotwords.earned) == 1:  # There are no hotwords, so no label gains by them.
            weights = weights._replace(hotword_score=0.0)
        return Rules(self.vocabulary.tables, hotwords, weights)

    def _automaton(self, phrases: list[str]) -> Automaton:
        return build_automaton(phrases, self.segmented, self._marks_in_words)

    def _spell_tokens(self) -> None:
        """Let each mark that no known word or hotword has end a word, as a space does.

        A model that punctuates would otherwise miss every such word before a comma.
        """
        phrases = {phrase for phrases in self.hotwords.values() for phrase in phrases}
        known = {*self.vocabulary.letters, *"".join(phrases)}
        marks = set(filter(is_punctuation, alphabet_of(self.tokens))) - set(APOSTROPHES)
        self._marks_in_words = "".join(sorted(marks & known))
        table = dict.fromkeys(map(ord, marks - known if known else ()), WORDSEP)
        self.spellings = [t if TAG.fullmatch(t) else t.translate(table) for t in self.tokens]
        self.tabulate()

    def tabulate(self) -> None:
        """Build the kernels' tables of the letters in `spellings`."""
        raise NotImplementedError

    @property
    def most_tokens(self) -> int:
        return max(self.config.beam_size, _FEWEST_TOKENS)

    @property
    def token_threshold(self) -> float:
        share = 1 / 2 if len(self.tokens) <= _MOST_LETTERS else 1 / 4
        return self.config.token_threshold or share * self.config.beam_threshold

    @property
    def blank_threshold(self) -> float:
        return self.config.blank_threshold or self.config.beam_threshold / 4
