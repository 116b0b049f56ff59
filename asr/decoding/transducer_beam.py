"""Run a transducer's beam search, with the language models and hotwords of the frame search.

A path is a sequence of tokens that waits at a frame, and its score sums all ways to get there.
Each round runs the joiner for all paths at the earliest frame. The paths that result compete with
those that wait at later frames, to which TDT's durations have taken them.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.config import DecodeConfig
from asr.decoding import frame_search
from asr.decoding.frame_search import Beam
from asr.decoding.greedy import Emission, as_hypothesis
from asr.decoding.hypothesis import Hypothesis
from asr.decoding.search import BeamSearch
from asr.decoding.text_scores import HYPOTHESIS, Rules, add_letter
from asr.decoding.trie import code_points
from asr.decoding.vocabulary import Vocabulary
from asr.models.transducer import TransducerHead
from asr.support.native.jit import serial
from asr.text.normalise import written_words

_TRIED_PER_PATH = 4  # A round scores the text of this many labels for each place in the beam.
_LEAST_DURATION_SHARE = 0.02  # A duration is tried if it is this likely beside the best one.


class TransducerBeam(BeamSearch):
    def __init__(
        self,
        head: TransducerHead,
        computing: Callable[[], AbstractContextManager[object]],
        tokens: list[str],
        vocabulary: Vocabulary,
        config: DecodeConfig,
        segmented: bool = True,
    ) -> None:
        """The head runs inside `computing`, which sets its precision."""
        super().__init__(tokens, vocabulary, config, segmented)
        self.head, self.computing = head, computing

    def tabulate(self) -> None:
        self.letters = code_points(self.spellings)

    def best_hypotheses(
        self, greedy: Sequence[Hypothesis], ids: Sequence[str | None]
    ) -> Iterator[Hypothesis]:
        for hypothesis, name in zip(greedy, ids or itertools.repeat(None)):
            search = TransducerSearch(self, name)
            search.feed(torch.as_tensor(hypothesis.states, device=self.head.joiner.bias.device))
            yield search.best()


@dataclass(eq=False, slots=True)
class _Prefix:
    """A sequence of tokens, with all that follows from those alone."""

    number: int  # Equal sequences have the same number.
    token: int
    text: Any  # Its HYPOTHESIS record.
    history: ndarray
    bonus: float  # What the language model and the hotwords add to its rank.
    state: Tensor  # The predictor's state, which lacks the last token until there is a prediction.
    prediction: Tensor | None = None


class _Trail(NamedTuple):
    emission: Emission
    before: "_Trail | None"


@dataclass(slots=True)
class _Path:
    prefix: _Prefix
    frame: int
    at_frame: int  # The labels that it has written at that frame.
    score: float
    trail: _Trail | None  # The emissions of the best of the ways that the score sums.
    best: float = field(init=False)

    def __post_init__(self) -> None:
        self.best = self.score

    def rank(self) -> float:
        return self.score + self.prefix.bonus


class TransducerSearch:
    """Searches one utterance. However its frames are cut into chunks, the result is the same."""

    def __init__(self, owner: TransducerBeam, name: str | None = None) -> None:
        self._owner, self._head, self._rules = owner, owner.head, owner.rules_for(name)
        root = Beam(np.zeros(1, HYPOTHESIS), owner.vocabulary.history[None].astype(np.int32))
        frame_search.start(self._rules, root)
        state = self._head.joiner.bias.new_zeros(self._head.predictor.state_size)
        prefix = _Prefix(0, self._head.blank, root.hypotheses[0], root.histories[0], 0.0, state)
        self._paths, self._num_frames = [_Path(prefix, 0, 0, 0.0, None)], 0
        self._numbers: dict[tuple[int, int], int] = {}  # By the number before, and the token.

    @torch.no_grad()
    def feed(self, frames: Tensor) -> None:
        """Take the next encoder states, [frames, width]."""
        config, first = self._owner.config, self._num_frames
        self._num_frames += len(frames)
        with self._owner.computing():
            while (now := min(path.frame for path in self._paths)) < self._num_frames:
                due = [path for path in self._paths if path.frame == now]
                waiting = [path for path in self._paths if path.frame > now]
                paths = _merged([*waiting, *self._expand(due, frames[now - first])])
                paths = heapq.nlargest(config.beam_size, paths, key=_Path.rank)
                floor = paths[0].rank() - config.beam_threshold
                self._paths = [path for path in paths if not path.rank() < floor]

    def best(self) -> Hypothesis:
        """Return the best hypothesis as if the utterance ended here. More frames may be fed."""
        tokens, ended = self._owner.tokens, _texts_of([path.prefix for path in self._paths])
        frame_search.finish(self._rules, ended, is_allowed := np.empty(len(self._paths), bool))
        scores = ended.hypotheses["settled"] + [path.score for path in self._paths]
        slots = (-scores).argsort(kind="stable")
        # If every path ends inside a word, keep the partial word rather than lose it.
        slots = slots[is_allowed[slots]] if is_allowed.any() else slots
        totals: dict[str, float] = collections.defaultdict(lambda: -math.inf)
        likeliest: dict[str, list[Emission]] = {}
        for slot in slots.tolist():
            emissions = _unwound(self._paths[slot].trail)
            text = written_words("".join(tokens[emission.token] for emission in emissions))
            likeliest.setdefault(text, emissions)
            totals[text] = _log_add(totals[text], float(scores[slot]))
        nbest = sorted(totals.items(), key=lambda entry: -entry[1])[: self._owner.config.nbest]
        return replace(as_hypothesis(likeliest[nbest[0][0]], self._num_frames, tokens), nbest=nbest)

    def _expand(self, paths: list[_Path], frame: Tensor) -> Iterator[_Path]:
        """Yield what these paths become after a blank, and after each likely label."""
        owner, head = self._owner, self._head
        logits, of_durations = head.join(frame, self._predictions([path.prefix for path in paths]))
        scores = logits.log_softmax(1)
        likeliest = scores[:, :-1].topk(min(owner.most_tokens, head.blank))
        blanks, best, labels = (x.numpy(force=True) for x in (scores[:, -1:], *likeliest))
        durations = list(map(_likely_durations, of_durations.log_softmax(1).tolist()))

        for path, blank, choices in zip(paths, blanks[:, 0].tolist(), durations):
            for duration, score in choices:
                frames = path.frame + max(duration, 1)
                yield _Path(path.prefix, frames, 0, path.score + blank + score, path.trail)

        is_likely = best >= np.maximum(best[:, :1], blanks) - owner.token_threshold
        rows, columns = np.nonzero(is_likely & (best[:, :1] >= blanks - owner.blank_threshold))
        ranks = np.array([path.rank() for path in paths])[rows] + best[rows, columns]
        tried = (-ranks).argsort(kind="stable")[: _TRIED_PER_PATH * owner.config.beam_size]
        rows, columns = rows[tried].tolist(), columns[tried]
        prefixes = self._extended([paths[row].prefix for row in rows], labels[rows, columns])
        for row, prefix, label_score in zip(rows, prefixes, best[rows, columns].tolist()):
            path = paths[row]
            for duration, score in durations[row] if prefix else ():
                assert prefix
                trail = _Trail(
                    Emission(prefix.token, path.frame, duration, label_score), path.trail
                )
                advance = duration or int(path.at_frame + 1 == head.max_symbols)
                place = path.frame + advance, 0 if advance else path.at_frame + 1
                yield _Path(prefix, *place, path.score + label_score + score, trail)

    def _predictions(self, prefixes: list[_Prefix]) -> Tensor:
        """Run the predictor only now, as most new prefixes leave the beam before they need it."""
        if new := [prefix for prefix in dict.fromkeys(prefixes) if prefix.prediction is None]:
            states = torch.stack([prefix.state for prefix in new])
            labels = torch.tensor([prefix.token for prefix in new], device=states.device)
            for prefix, prediction, state in zip(new, *self._head.predictor.step(labels, states)):
                prefix.prediction, prefix.state = prediction, state
        return torch.stack([p.prediction for p in prefixes if p.prediction is not None])

    def _extended(self, parents: list[_Prefix], tokens: ndarray) -> Iterator[_Prefix | None]:
        """Yield each parent with its token added, or None if the lexicon forbids that."""
        if not parents:
            return
        texts, bonuses = _texts_of(parents), np.empty(len(parents))
        _add_tokens(self._rules, *self._owner.letters, tokens, texts, bonuses)
        for parent, token, *text, bonus in zip(parents, tokens.tolist(), *texts, bonuses.tolist()):
            number = self._numbers.setdefault((parent.number, token), len(self._numbers) + 1)
            prefix = _Prefix(number, token, text[0], text[1], bonus, parent.state)
            yield prefix if bonus > -math.inf else None


@serial
def _add_tokens(
    rules: Rules, letters: ndarray, starts: ndarray, tokens: ndarray, texts: Beam, bonuses: ndarray
) -> None:
    for index in range(len(tokens)):
        hyp, history, is_allowed = texts.hypotheses[index], texts.histories[index], True
        for letter in letters[starts[tokens[index]] : starts[tokens[index] + 1]]:
            is_allowed = is_allowed and add_letter(rules, hyp, history, letter)
        bonuses[index] = hyp.settled + hyp.lookahead + hyp.pending if is_allowed else -np.inf


def _texts_of(prefixes: list[_Prefix]) -> Beam:
    """Copy these prefixes' records, for a kernel to change."""
    records = bytearray(b"".join(prefix.text.tobytes() for prefix in prefixes))
    return Beam(np.frombuffer(records, HYPOTHESIS), np.array([p.history for p in prefixes]))


def _likely_durations(scores: list[float]) -> list[tuple[int, float]]:
    floor = max(scores, default=0.0) + math.log(_LEAST_DURATION_SHARE)
    return [(n, score) for n, score in enumerate(scores or [0.0]) if not score < floor]


def _merged(paths: list[_Path]) -> list[_Path]:
    merged: dict[tuple[int, int], _Path] = {}
    for path in paths:
        if (same := merged.setdefault((path.prefix.number, path.frame), path)) is not path:
            same.score = _log_add(same.score, path.score)
            same.at_frame = max(same.at_frame, path.at_frame)
            if path.best > same.best:
                same.best, same.trail = path.best, path.trail
    return list(merged.values())


def _log_add(a: float, b: float) -> float:
    high = max(a, b)
    return high if high == -math.inf else high + math.log1p(math.exp(min(a, b) - high))


def _unwound(trail: _Trail | None) -> list[Emission]:
    emissions = []
    while trail:
        emissions.append(trail.emission)
        trail = trail.before
    return emissions[::-1]
