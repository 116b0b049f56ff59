"""What a model's emissions become on the host: scores, paths, and the text that a path writes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from asr.criteria import Criterion
from asr.decoding.alignment import best_states
from asr.support.errors import InputError
from asr.support.runs import run_starts
from asr.text.normalise import as_words


class Hypothesis(NamedTuple):
    text: str
    score: float
    path: list[int]  # The class of each frame, on a likely path that spells the text.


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


def best_paths(criterion: Criterion, emissions: Tensor, lengths: Tensor) -> Tensor:
    """The class of each frame, [batch, frames].

    If a criterion of the user's has a `decode` of its own, this is the best path that spells what
    it decodes.
    """
    paths = criterion.best_paths(emissions, lengths.to(emissions.device, non_blocking=True))
    if type(criterion).decode is Criterion.decode:
        return paths
    paths, decoded = paths.cpu(), criterion.viterbi(emissions, lengths)
    for path, tokens, scores in zip(paths, decoded, path_scores(criterion, emissions, lengths)):
        lattice = Criterion.lattice(criterion, tokens)
        if states := best_states(*scores, lattice):
            path[: len(states)] = torch.from_numpy(lattice.labels[0, states])
    return paths.to(emissions.device) % emissions.shape[2]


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

    def collapse(self, path: ndarray) -> list[int]:
        """The class of each run on a path, but for the silent one."""
        return [label for label in path[run_starts(path)].tolist() if label != self.silent]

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
