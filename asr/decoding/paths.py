"""Turn a path with one class a frame into tokens and text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.criteria import Criterion
from asr.criteria.lattice import best_states
from asr.decoding.hypothesis import Hypothesis, UtteranceScores
from asr.support.errors import InputError
from asr.support.runs import run_starts
from asr.text.normalise import written_words


@torch.no_grad()
def path_scores(criterion: Criterion, emissions: Tensor, lengths: Tensor) -> list[UtteranceScores]:
    frames, transitions = criterion.path_scores(emissions, lengths.to(emissions.device))
    on_host = None if transitions is None else transitions.numpy(force=True)
    rows = zip(frames.numpy(force=True), lengths.tolist())
    return [UtteranceScores(row[:length].copy(), on_host) for row, length in rows]


def best_paths(criterion: Criterion, emissions: Tensor, lengths: Tensor) -> Tensor:
    """Return the class of each frame, as [batch, frames].

    If a user's criterion overrides `decode`, this is the best path that spells its result.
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
    """Maps a criterion's classes to tokens, repeat labels and the silent class."""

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

    def hypothesis(
        self, path: ndarray, log_probabilities: ndarray, runs: ndarray | None = None
    ) -> Hypothesis:
        """Collapse a path into tokens, each with the log probability of its best frame.

        A new token begins where `runs` changes, which by default is the path itself.
        """
        starts = run_starts(path if runs is None else runs)
        ends, peaks = np.r_[starts, len(path)][1:], np.maximum.reduceat(log_probabilities, starts)
        kept = np.flatnonzero(path[starts] != self.silent)
        tokens = path[starts[kept]] - self.num_replabels
        if self.num_replabels:  # A repeat label, now below zero, repeats a token just before it.
            before = np.r_[-1, tokens][:-1]
            counts = np.where(tokens >= 0, 1, (before >= 0) * (tokens + self.num_replabels + 1))
            tokens, kept = np.where(tokens >= 0, tokens, before).repeat(counts), kept.repeat(counts)
        return Hypothesis(tokens, starts[kept], ends[kept], peaks[kept], log_probabilities)

    def scored_hypothesis(self, path: ndarray, scores: UtteranceScores) -> Hypothesis:
        on_path = scores.log_probabilities()[np.arange(len(path)), path]
        return self.hypothesis(path, on_path).with_marks_attached(self.tokens)

    def write(self, label: int, repeatable: str) -> tuple[str, str]:
        """Return the text that entering a class writes, and what a repeat label then repeats."""
        if label == self.silent:
            return "", repeatable
        if label < self.num_replabels:
            return repeatable * (label + 1), ""
        token = self.tokens[label - self.num_replabels]
        return token, token if self.num_replabels else ""

    def texts_of_runs(self, path: Iterable[int]) -> Iterator[str]:
        """Yield the text that each run of equal classes writes."""
        repeatable = ""
        for label, _ in itertools.groupby(path):
            written, repeatable = self.write(label, repeatable)
            yield written

    def text_of(self, path: Sequence[int]) -> str:
        return written_words("".join(self.texts_of_runs(path)))
