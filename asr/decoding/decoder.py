"""The one route from emissions to words, and the simplest decoder on it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from numpy import ndarray
from torch import Tensor

from asr.criteria import Criterion
from asr.support.errors import InputError
from asr.text.normalise import as_words


class Hypothesis(NamedTuple):
    text: str
    score: float | None  # None if the decoder ranks no alternatives.
    path: list[int]  # The class of each frame, on a likely path that spells the text.
    evidence: ndarray | None = None  # For the confidence of each word, if that is measured.


class Decoder(Protocol):
    def decode(
        self, emissions: Tensor, lengths: Tensor, ids: Sequence[str] = ()
    ) -> Iterator[list[Hypothesis]]:
        """For each utterance of [batch, frames, classes], its hypotheses from the best down.

        `ids` name the utterances, where each may have hotwords of its own.
        """


@dataclass(frozen=True)
class BestPath:
    criterion: Criterion
    to_words: Callable[[list[int]], str]

    def decode(
        self, emissions: Tensor, lengths: Tensor, ids: Sequence[str] = ()
    ) -> Iterator[list[Hypothesis]]:
        paths = self.criterion.best_paths(emissions, lengths.to(emissions.device)).tolist()
        for tokens, path, length in zip(self.criterion.viterbi(emissions, lengths), paths, lengths):
            yield [Hypothesis(self.to_words(tokens.tolist()), None, path[:length])]


class UtteranceScores(NamedTuple):
    """One utterance's `PathScores`, on the host."""

    frames: ndarray
    transitions: ndarray | None

    def log_probabilities(self) -> ndarray:
        return torch.from_numpy(self.frames).log_softmax(-1).numpy()


@torch.no_grad()
def path_scores(criterion: Criterion, emissions: Tensor, lengths: Tensor) -> list[UtteranceScores]:
    frames, transitions = criterion.path_scores(emissions, lengths.to(emissions.device))
    moves = None if transitions is None else transitions.numpy(force=True)
    rows = zip(frames.numpy(force=True), lengths.tolist())
    return [UtteranceScores(row[:length].copy(), moves) for row, length in rows]


@dataclass(frozen=True)
class Labels:
    """What a criterion's classes mean."""

    tokens: Sequence[str]
    silent: int | None  # The blank or garbage.
    num_replabels: int = 0

    @classmethod
    def of(cls, criterion: Criterion, tokens: Sequence[str]) -> "Labels":
        silent, classes = criterion.silent, criterion.num_outputs
        if classes != criterion.num_replabels + len(tokens) + int(silent is not None):
            raise InputError(
                f"The criterion has {classes} classes for {len(tokens)} tokens. To decode with it, "
                "set its `silent` to the class that stands for no token."
            )
        return cls(tokens, silent and silent % classes, criterion.num_replabels)

    def write(self, label: int, repeatable: str) -> tuple[str, str]:
        """What entering a class writes, and what a repeat label could repeat afterwards."""
        if label == self.silent:
            return "", repeatable
        if label < self.num_replabels:
            return repeatable * (label + 1), ""
        token = self.tokens[label - self.num_replabels]
        return token, token if self.num_replabels else ""

    def text_of(self, path: Sequence[int]) -> str:
        parts, repeatable = [], ""
        for label, _ in itertools.groupby(path):
            written, repeatable = self.write(label, repeatable)
            parts.append(written)
        return as_words("".join(parts))
