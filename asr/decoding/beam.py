"""Run a prefix beam search over the classes of frames, with any lexicon and language model.

A hypothesis is a text with the label of its last frame, and its score sums all paths that give
both. Texts are compared by their letters, so all ways to cut a word into pieces count together.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from asr.config import DecodeConfig
from asr.criteria import Criterion
from asr.decoding import frame_search
from asr.decoding.frame_search import NO_LABEL, Beam, Classes, Pruning, Scratch
from asr.decoding.hypothesis import Hypothesis, UtteranceScores
from asr.decoding.paths import Labels
from asr.decoding.search import BeamSearch
from asr.decoding.text_scores import HYPOTHESIS, Rules
from asr.decoding.trie import code_points
from asr.decoding.vocabulary import Vocabulary
from asr.support.errors import InputError
from asr.text import WORDSEP

_NO_TRANSITIONS = np.empty((0, 0), np.float32)


class ScoredPath(NamedTuple):
    text: str
    score: float
    path: list[int]  # The class of each frame, on a likely path that spells the text.


class FrameBeam(BeamSearch):
    def __init__(
        self,
        criterion: Criterion,
        tokens: list[str],
        vocabulary: Vocabulary,
        config: DecodeConfig,
        segmented: bool = True,
    ) -> None:
        self.labels = Labels.of(criterion, tokens)
        super().__init__(tokens, vocabulary, config, segmented)

    def tabulate(self) -> None:
        self.classes = _classes(replace(self.labels, tokens=self.spellings))

    def best_hypotheses(
        self, greedy: Sequence[Hypothesis], ids: Sequence[str | None]
    ) -> Iterator[Hypothesis]:
        scores = _scores_of(greedy)
        return map(self.as_hypothesis, self.search_all(scores, ids), scores)

    def best_texts(self, greedy: Sequence[Hypothesis], ids: Sequence[str | None]) -> Iterator[str]:
        return (nbest[0].text for nbest in self.search_all(_scores_of(greedy), ids))

    def as_hypothesis(self, nbest: list[ScoredPath], scores: UtteranceScores) -> Hypothesis:
        best = self.labels.scored_hypothesis(np.array(nbest[0].path), scores)
        return replace(best, nbest=[(entry.text, entry.score) for entry in nbest])

    def search_all(
        self, utterances: Sequence[UtteranceScores], ids: Sequence[str | None] = ()
    ) -> Iterator[list[ScoredPath]]:
        """Search the utterances on as many threads as PyTorch has, and yield results in order."""
        arguments = (*zip(*utterances), ids or itertools.repeat(None)) if utterances else ((),)
        if (threads := min(torch.get_num_threads(), len(utterances))) < 2:
            yield from map(self.search, *arguments)
        else:
            with ThreadPoolExecutor(threads) as pool:
                yield from pool.map(self.search, *arguments)

    def search(
        self, scores: ndarray, transitions: ndarray | None = None, name: str | None = None
    ) -> list[ScoredPath]:
        """Return the best texts for `scores` [frames, classes] and any ASG `transitions`."""
        search = self.start(transitions, name)
        search.feed(scores)
        return search.best()

    def start(self, transitions: ndarray | None = None, name: str | None = None) -> "Search":
        """Start one utterance's search. `name` is its id, if it may have hotwords of its own."""
        return Search(self, self.rules_for(name), transitions)


class Search:
    """Searches one utterance. However its frames are cut into chunks, the result is the same."""

    def __init__(self, owner: FrameBeam, rules: Rules, transitions: ndarray | None) -> None:
        config, history = owner.config, owner.vocabulary.history
        self._owner, self._rules = owner, rules
        self._transitions = _NO_TRANSITIONS
        if transitions is not None:
            self._transitions = np.ascontiguousarray(transitions, np.float32)
        self._pruning = _pruning(owner, self._transitions)

        width = config.beam_size
        num_labels = 1 + min(len(owner.classes.separators), owner.most_tokens)
        try:
            self._scratch = _scratch(width, num_labels, len(history))
            self._beam = Beam(
                np.zeros(width, HYPOTHESIS), np.empty((width, len(history)), np.int32)
            )
        except (MemoryError, ValueError):
            raise InputError(
                f"A beam of {width:,} does not fit in memory. Lower --beam_size."
            ) from None
        self._beam.histories[0] = history
        self._size = 1
        self._trails: list[ndarray] = []
        frame_search.start(self._rules, self._beam)

    def feed(self, scores: ndarray) -> None:
        classes = self._owner.classes
        if scores.shape[1:] != classes.separators.shape:
            raise ValueError(f"The scores need {len(classes.separators)} classes a frame.")
        self._trails.append(np.empty((len(scores), len(self._beam.hypotheses), 2), np.int32))
        self._size = frame_search.advance(
            self._rules,
            classes,
            self._pruning,
            np.ascontiguousarray(scores, np.float32),
            self._transitions,
            self._beam,
            self._size,
            self._scratch,
            self._trails[-1],
        )

    def best(self) -> list[ScoredPath]:
        """Return the best texts as if the utterance ended here. More frames may still be fed."""
        ended = Beam(*(part[: self._size].copy() for part in self._beam))
        is_allowed = np.empty(self._size, bool)
        frame_search.finish(self._rules, ended, is_allowed)
        texts, scores = ended.hypotheses["text"], ended.hypotheses["paths"]
        scores = scores + ended.hypotheses["settled"]
        slots = (-scores).argsort(kind="stable")
        # If every hypothesis ends inside a word, keep the partial word rather than lose it.
        slots = slots[is_allowed[slots]] if is_allowed.any() else slots

        _, firsts, groups = np.unique(texts[slots], return_index=True, return_inverse=True)
        totals = np.full(len(firsts), -math.inf)
        with np.errstate(invalid="ignore"):  # A model that has diverged emits NaN.
            np.logaddexp.at(totals, groups, scores[slots])
        best = np.lexsort([firsts, -totals])[: self._owner.config.nbest]
        paths = (self._path(slot) for slot in slots[firsts[best]].tolist())
        return [
            ScoredPath(self._owner.labels.text_of(path), total, path)
            for path, total in zip(paths, totals[best].tolist())
        ]

    def _path(self, slot: int) -> list[int]:
        path = np.empty(end := sum(map(len, self._trails)), np.int32)
        for trail in reversed(self._trails):
            slot = frame_search.unwind(trail, slot, path[end - len(trail) : end])
            end -= len(trail)
        return path.tolist()


def _scores_of(greedy: Sequence[Hypothesis]) -> list[UtteranceScores]:
    return [hypothesis.frames.scores for hypothesis in greedy if hypothesis.frames]


def _classes(labels: Labels) -> Classes:
    written = [""] * labels.num_replabels + list(labels.tokens)
    if labels.silent is not None:
        written.append("")
    separators = np.array([token.count(WORDSEP) for token in written])
    silent = NO_LABEL if labels.silent is None else labels.silent
    return Classes(*code_points(written), separators, silent, labels.num_replabels)


def _pruning(search: FrameBeam, transitions: ndarray) -> Pruning:
    """Widen the thresholds by the transitions' range, since tokens are pruned by frame scores."""
    config, has_lm = search.config, bool(search.vocabulary.lm)
    spread = float(np.ptp(transitions)) if len(transitions) else 0.0
    return Pruning(
        float(config.beam_threshold),
        search.token_threshold + spread,
        search.blank_threshold + spread,
        drops_outranked=has_lm and config.lm_weight > 0 and config.nbest == 1,
    )


def _scratch(width: int, num_labels: int, history_size: int) -> Scratch:
    most = width * num_labels
    return Scratch(
        np.empty(num_labels, np.int64),
        Beam(np.empty(most, HYPOTHESIS), np.empty((most, history_size), np.int32)),
        np.empty(most, np.uint64),
        np.full(2 ** (1 + most.bit_length()), -1, np.int32),
        np.empty(most, np.int64),
        np.empty(width),
    )
