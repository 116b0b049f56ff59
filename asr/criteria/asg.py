"""The auto segmentation criterion (Collobert et al., 2016)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asr.criteria.base import Criterion, PathScores, checked_lengths, padded_targets
from asr.criteria.kernels import backend_for
from asr.criteria.lattice import Lattice, chain


def asg_loss(
    emissions: Tensor, transitions: Tensor, targets: Sequence[Tensor], lengths: Tensor | None = None
) -> Tensor:
    """Return the log-sum-exp score of all paths minus that of each target's paths, [batch].

    `emissions` is [batch, frames, classes]. In `transitions` [classes + 1, classes], row 0 scores
    the first label and [1 + i, j] the move from j to i. Targets are already packed. One that cannot
    fit its frames has loss `inf` and zero gradient; an empty one fits only an empty utterance.
    """
    lengths = checked_lengths(emissions, lengths)
    _check_transitions(emissions, transitions)
    labels, counts = padded_targets(emissions, targets)
    backend = backend_for("asg", emissions, labels.shape[1])
    return backend.asg(emissions, transitions, labels, counts, lengths)


def asg_viterbi(emissions: Tensor, transitions: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Return the class of each frame on the best path, [batch, frames], with zeros as padding."""
    lengths = checked_lengths(emissions, lengths)
    _check_transitions(emissions, transitions)
    backend = backend_for("asg_viterbi", emissions)
    return backend.asg_viterbi(emissions.detach(), transitions.detach(), lengths)


class ASG(Criterion):
    """The ASG criterion over `num_classes` tokens.

    The emissions' classes are the repeat labels (class r means r + 1 more of the token before),
    then the tokens, then garbage, which stands before, between and after a target's labels.
    `self_loop` is the initial score of staying in a class.
    """

    def __init__(
        self,
        num_classes: int,
        num_replabels: int = 1,
        use_garbage: bool = True,
        self_loop: float = 0.0,
    ) -> None:
        super().__init__()
        if num_classes < 1 or num_replabels < 0:
            raise ValueError("ASG needs num_classes of 1 or more and num_replabels of 0 or more.")
        self.num_tokens = num_classes
        self.num_replabels = num_replabels
        self.silent = self.garbage = num_replabels + num_classes if use_garbage else None
        self.num_outputs = num_replabels + num_classes + int(use_garbage)
        transitions = torch.zeros(self.num_outputs + 1, self.num_outputs)
        transitions[1:].fill_diagonal_(self_loop)
        self.transitions = nn.Parameter(transitions)

    def loss(self, emissions: Tensor, labels: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        return asg_loss(emissions, self.transitions, labels, lengths)

    def best_paths(self, emissions: Tensor, lengths: Tensor) -> Tensor:
        return asg_viterbi(emissions, self.transitions, lengths)

    def path_scores(self, emissions: Tensor, lengths: Tensor) -> PathScores:
        # A constant for each frame changes no path's rank, and keeps the scores small.
        return PathScores(emissions.float().log_softmax(-1), self.transitions)

    def lattice(self, target: Tensor) -> Lattice:
        return chain(self._labels(target), blank=None)

    def min_frames(self, target: Tensor) -> int:
        return len(self._labels(target))

    def fits(self, target: Tensor, num_frames: int) -> bool:
        # Without garbage, an empty target has no label for any frame to take.
        return 0 < self.min_frames(target) <= num_frames

    def pack(self, target: Tensor) -> Tensor:
        return torch.tensor(self._labels(target), dtype=torch.long)

    def unpack(self, labels: list[int]) -> list[int]:
        tokens: list[int] = []
        repeatable = False  # A repeat label at the start, or after another, has nothing to repeat.
        for label in labels:
            if label >= self.num_replabels:
                tokens.append(label - self.num_replabels)
            elif repeatable:
                tokens += [tokens[-1]] * (label + 1)
            repeatable = label >= self.num_replabels
        return tokens

    def _labels(self, target: Tensor) -> list[int]:
        labels = []
        for token, run in itertools.groupby(torch.as_tensor(target).tolist()):
            if not 0 <= token < self.num_tokens:
                raise ValueError(f"A target holds {token}, outside 0..{self.num_tokens - 1}.")
            remaining = len(list(run))
            while remaining:
                repeats = min(remaining - 1, self.num_replabels)
                labels.append(token + self.num_replabels)
                if repeats:
                    labels.append(repeats - 1)
                remaining -= 1 + repeats
        if self.garbage is None:
            return labels
        spaced = [self.garbage] * (2 * len(labels) + 1)
        spaced[1::2] = labels
        return spaced


def _check_transitions(emissions: Tensor, transitions: Tensor) -> None:
    classes = emissions.shape[-1]
    if transitions.shape != (classes + 1, classes) or transitions.device != emissions.device:
        raise ValueError(
            f"Emissions of {classes} classes on {emissions.device} need transitions of shape "
            f"[{classes + 1}, {classes}] there, not {list(transitions.shape)} on "
            f"{transitions.device}."
        )
