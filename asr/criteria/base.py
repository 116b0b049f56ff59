"""What the trainer asks of a criterion."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr.criteria.inputs import checked_lengths, to_device
from asr.criteria.kernels import backend_for
from asr.criteria.lattice import Lattice, chain
from asr.criteria.targets import PackedTargets


class PathScores(NamedTuple):
    """A path's score is the sum of its frames' scores and of its transitions."""

    frames: Tensor  # [batch, frames, classes]
    transitions: Tensor | None  # [classes + 1, classes], as ASG's


class Criterion(nn.Module):
    """A loss over emissions [batch, frames, classes], with its decoder.

    Targets are one 1-D tensor of token indices an utterance, and lengths count frames. When both
    are on the host, nothing here but `viterbi` waits for the device.
    """

    num_outputs: int  # The classes that the model must emit.
    silent: int | None = None  # The class that stands for no token: the blank, or garbage.
    num_replabels = 0  # The first classes, which repeat the token before.

    def forward(
        self,
        emissions: Tensor,
        targets: Sequence[Tensor],
        lengths: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Each utterance's loss over its number of labels: their "mean", or with "none" all."""
        if reduction not in ("mean", "none"):
            raise ValueError(f"reduction is {reduction!r}; it must be 'mean' or 'none'.")
        labels, num_labels = labels_of(self, targets, emissions.device)
        losses = self.loss(emissions, labels, lengths) / num_labels
        return losses.mean() if reduction == "mean" else losses

    def pack_batch(
        self, targets: Sequence[Tensor], for_gpu: bool, rounded: bool = False
    ) -> PackedTargets:
        """All that `forward` would do with these targets on the host."""
        return PackedTargets([self.pack(target) for target in targets], rounded=rounded)

    def viterbi(self, emissions: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
        """The tokens on each utterance's best path, on the host."""
        labels, counts = self.decode(emissions, lengths)
        return [
            torch.tensor(self.unpack(row[:count]), dtype=torch.long)
            for row, count in zip(labels.tolist(), counts.tolist())
        ]

    def loss(self, emissions: Tensor, labels: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        """One loss an utterance for packed targets, not normalised."""
        raise NotImplementedError

    def decode(self, emissions: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Collapsed best paths, padded to [batch, frames], and their lengths, on the device."""
        lengths = checked_lengths(emissions, lengths)
        silent = self.silent and self.silent % emissions.shape[-1]
        return collapse(self.best_paths(emissions, lengths), lengths, silent)

    def path_scores(self, emissions: Tensor, lengths: Tensor) -> PathScores:
        """What beam search and alignment score paths by."""
        return PathScores(emissions.float().log_softmax(-1), None)

    def best_paths(self, emissions: Tensor, lengths: Tensor) -> Tensor:
        """The class of each frame on the best path, [batch, frames]."""
        with torch.no_grad():
            scores, transitions = self.path_scores(emissions, lengths)
        if transitions is None:
            return scores.argmax(-1)
        return backend_for("asg_viterbi", scores).asg_viterbi(scores, transitions.detach(), lengths)

    def lattice(self, target: Tensor) -> Lattice:
        """The paths that spell a target."""
        return chain(self.pack(target).tolist(), self.silent)

    def min_frames(self, target: Tensor) -> int:
        """The fewest frames that can spell this target."""
        raise NotImplementedError

    def fits(self, target: Tensor, num_frames: int) -> bool:
        return self.min_frames(target) <= num_frames

    def pack(self, target: Tensor) -> Tensor:
        """Turn tokens into the labels that the loss aligns."""
        return target

    def unpack(self, labels: list[int]) -> list[int]:
        """Turn the labels of a collapsed path into tokens."""
        return labels


def labels_of(
    criterion: Criterion, targets: Sequence[Tensor], device: torch.device
) -> tuple[Sequence[Tensor], Tensor]:
    """The packed targets, and what each one's loss is divided by."""
    labels: Sequence[Tensor]
    if isinstance(targets, PackedTargets):
        labels, counts = targets, targets.counts
    else:
        labels = [criterion.pack(target) for target in targets]
        counts = torch.tensor([len(row) for row in labels])
    return labels, to_device(counts, device).clamp_min(1)


def collapse(paths: Tensor, lengths: Tensor, silent: int | None) -> tuple[Tensor, Tensor]:
    """The label of each run in [batch, frames], but for the silent class, and their counts."""
    return backend_for("collapse", paths).collapse(paths, lengths, -1 if silent is None else silent)
