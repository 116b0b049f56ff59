"""Prefix beam search for every criterion, with or without a lexicon and a language model.

A hypothesis is a text with the label of its last frame, and its score sums all paths that give
both. Texts are compared by their letters, so all ways to cut a word into pieces count together.
"""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy import ndarray
from torch import Tensor

from asr.config import DecodeConfig
from asr.criteria import Criterion
from asr.decoding.decoder import Hypothesis, Labels, path_scores
from asr.decoding.vocabulary import Vocabulary
from asr.text import WORDSEP

# A path this far below a full beam's worst hypothesis is not worth adding to any.
_SLACK = 2.0


@dataclass(eq=False, slots=True)
class _Prefix:
    words: tuple[str, ...]
    partial: str
    lm_state: Hashable
    word_scores: float  # The weighted scores of the complete words.
    with_lookahead: float  # The same, with the lookahead of the partial one.
    after: dict[str, "_Prefix | None"] = field(default_factory=dict)


_Key = tuple[_Prefix, int, str]  # With the last class, and the token that could be repeated.
# The summed score, the best single contribution to it, and that one's path as nested pairs.
_Beam = dict[_Key, list[Any]]


class BeamSearch:
    def __init__(
        self, criterion: Criterion, tokens: list[str], vocabulary: Vocabulary, config: DecodeConfig
    ) -> None:
        self.criterion, self.vocabulary, self.config = criterion, vocabulary, config
        self.labels = Labels.of(criterion, tokens)

    def decode(self, emissions: Tensor, lengths: Tensor) -> Iterator[list[Hypothesis]]:
        return itertools.starmap(self.search, path_scores(self.criterion, emissions, lengths))

    def search(self, scores: ndarray, transitions: ndarray | None = None) -> list[Hypothesis]:
        """The best transcripts of `scores` [frames, classes], under ASG's `transitions` if any."""
        texts = _Prefixes(self.vocabulary, self.config)
        classes = scores.shape[1]
        # Row j scores the moves from class j, and the last row, -1, the first label.
        moves = [[0.0] * classes] * (classes + 1)
        if transitions is not None:
            moves = [*transitions[1:].T.tolist(), transitions[0].tolist()]
        tops = [0.0] * (classes + 1) if transitions is None else list(map(max, moves))
        beam: _Beam = {(texts.empty, -1, ""): [0.0, 0.0, None]}
        for frame in scores:
            order = (-frame).argsort(kind="stable")
            beam = self._advance(beam, order.tolist(), frame[order].tolist(), moves, tops, texts)
        return self._rank(beam, texts)

    def with_weights(self, lm_weight: float, word_score: float) -> "BeamSearch":
        config = self.config.model_copy(update={"lm_weight": lm_weight, "word_score": word_score})
        return BeamSearch(self.criterion, list(self.labels.tokens), self.vocabulary, config)

    def _advance(
        self,
        beam: _Beam,
        labels: list[int],
        scores: list[float],
        moves: list[list[float]],
        tops: list[float],
        texts: "_Prefixes",
    ) -> _Beam:
        """`labels` and `scores` are one frame's, from the best down."""
        config, write = self.config, self.labels.write
        following: _Beam = {}
        kept: list[float] = []  # A heap of the best ranks so far.
        floor = best = -math.inf
        for (text, last, repeatable), (score, _, path) in beam.items():
            upper_bound = score + text.word_scores + max(config.word_score, 0) + tops[last]
            for label, emitted in zip(labels, scores):
                if upper_bound + emitted < floor:
                    break
                written, next_repeatable = (
                    ("", repeatable) if label == last else write(label, repeatable)
                )
                if not (longer := texts.extend(text, written) if written else text):
                    continue
                total, key = score + emitted + moves[last][label], (longer, label, next_repeatable)
                if entry := following.get(key):
                    entry[0] = _log_add(entry[0], total)
                    if total > entry[1]:
                        entry[1:] = total, (label, path)
                    continue
                following[key] = [total, total, (label, path)]
                best = max(best, rank := total + longer.with_lookahead)
                floor = max(floor, best - config.beam_threshold)
                if len(kept) < config.beam_size:
                    heapq.heappush(kept, rank)
                else:
                    heapq.heappushpop(kept, rank)
                    floor = max(floor, kept[0] - _SLACK)
        ranked = sorted(following.items(), key=lambda item: -item[1][0] - item[0][0].with_lookahead)
        return dict(ranked[: config.beam_size])

    def _rank(self, beam: _Beam, texts: "_Prefixes") -> list[Hypothesis]:
        ended = [(texts.extend(text, WORDSEP), entry) for (text, _, _), entry in beam.items()]
        whole = [(text, entry) for text, entry in ended if text]
        # If all are in the middle of a word, that is better written than lost.
        whole = whole or [(texts.close(text), entry) for (text, _, _), entry in beam.items()]
        totals: dict[str, float] = {}
        paths: dict[str, Any] = {}
        for text, (score, _, path) in whole:
            score += text.word_scores + self.config.lm_weight * self.vocabulary.finish(
                text.lm_state
            )
            name = " ".join(text.words)
            totals[name] = _log_add(totals.get(name, -math.inf), score)
            paths.setdefault(name, path)
        best = sorted(totals, key=lambda name: -totals[name])[: self.config.nbest]
        return [Hypothesis(name, totals[name], _unwind(paths[name])) for name in best]


class _Prefixes:
    """One object for each text that a search has met."""

    def __init__(self, vocabulary: Vocabulary, config: DecodeConfig) -> None:
        self.vocabulary, self.config = vocabulary, config
        self.empty = _Prefix((), "", vocabulary.start(), 0.0, 0.0)
        self._known: dict[tuple[tuple[str, ...], str], _Prefix] = {((), ""): self.empty}

    def extend(self, text: _Prefix, written: str) -> _Prefix | None:
        """None if the lexicon forbids it."""
        if written not in text.after:
            text.after[written] = self._extend(text, written)
        return text.after[written]

    def close(self, text: _Prefix) -> _Prefix:
        config, vocabulary, words = self.config, self.vocabulary, (*text.words, text.partial)
        if (words, "") not in self._known:
            state, score = vocabulary.score(text.lm_state, text.partial)
            if vocabulary.lm and text.partial not in vocabulary.words:
                score += config.unknown_score
            word_scores = text.word_scores + config.lm_weight * score + config.word_score
            self._known[words, ""] = _Prefix(words, "", state, word_scores, word_scores)
        return self._known[words, ""]

    def _extend(self, text: _Prefix, written: str) -> _Prefix | None:
        vocabulary, config = self.vocabulary, self.config
        for number, letters in enumerate(written.split(WORDSEP)):
            if number and text.partial:
                if vocabulary.closed and text.partial not in vocabulary.words:
                    return None
                text = self.close(text)
            key = text.words, text.partial + letters
            if key not in self._known:
                if (lookahead := vocabulary.lookahead.get(key[1])) is None:
                    if vocabulary.closed:
                        return None
                    lookahead = vocabulary.unknown + config.unknown_score if vocabulary.lm else 0.0
                with_lookahead = text.word_scores + config.lm_weight * lookahead
                self._known[key] = _Prefix(*key, text.lm_state, text.word_scores, with_lookahead)
            text = self._known[key]
        return text


def _log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


def _unwind(path: Any) -> list[int]:
    labels = []
    while path:
        label, path = path
        labels.append(label)
    return labels[::-1]
