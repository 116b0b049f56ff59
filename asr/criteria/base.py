"""The base class of criteria, and the checked, padded arguments that their kernels trust."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from asr.criteria.kernels import backend_for
from asr.criteria.lattice import Lattice, PackedLattice, chain
from asr.support.native.gpu import to_device


def rounded_width(count: int) -> int:
    """Round a count of labels or states up to the most that fit the same GPU kernel block."""
    return 2 ** max(count, 31).bit_length() - 1


class PackedTargets(Sequence[Tensor]):
    """Each utterance's labels. A criterion takes these in place of a list of tokens.

    With `rounded`, they are padded to one of a few widths.
    """

    def __init__(
        self, labels: Sequence[Tensor], lattice: PackedLattice | None = None, rounded: bool = False
    ) -> None:
        rows = [torch.as_tensor(row) for row in labels]
        if any(row.dim() != 1 or (len(row) and row.is_floating_point()) for row in rows):
            raise ValueError("Each target must be a 1-D tensor of class indices.")
        self.sizes = [len(row) for row in rows]
        self.counts = torch.tensor(self.sizes, dtype=torch.long)
        self.padded = torch.zeros(len(rows), 1, dtype=torch.long)  # [batch, longest or 1]
        if any(self.sizes):
            self.padded = pad_sequence([row.long() for row in rows], batch_first=True)
        if rounded:
            longest = self.padded.shape[1]
            self.padded = F.pad(self.padded, (0, rounded_width(longest) - longest))
        self.lattice = lattice
        # The labels that occur, if they can be read without waiting for a device.
        self.classes: set[int] | None = None
        if self.padded.is_cpu and not torch.compiler.is_compiling():
            self.classes = set(torch.cat(rows).tolist() if any(self.sizes) else [])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return list(self)[row]
        return self.padded[row, : self.sizes[row]]

    def map(self, function: Callable[[Any], Any]) -> "PackedTargets":
        """Return a copy with `function` applied to each tensor, for example to pin it."""
        mapped = copy.copy(self)
        mapped.counts, mapped.padded = function(self.counts), function(self.padded)
        mapped.lattice = self.lattice and PackedLattice(*map(function, self.lattice))
        return mapped


def checked_lengths(emissions: Tensor, lengths: Tensor | None) -> Tensor:
    """Check the lengths, and return them as a long tensor [batch] on the emissions' device."""
    if emissions.dim() != 3 or not emissions.is_floating_point() or not emissions.shape[2]:
        raise ValueError(
            "Emissions must be floats of shape [batch, frames, classes], "
            f"not {emissions.dtype} of shape {list(emissions.shape)}."
        )
    batch, frames, _ = emissions.shape
    if lengths is None:
        return torch.full((batch,), frames, device=emissions.device)
    lengths = torch.as_tensor(lengths)
    if lengths.shape != (batch,) or lengths.is_floating_point():
        raise ValueError(
            f"lengths must be {batch} whole numbers of frames, "
            f"not {lengths.dtype} of shape {list(lengths.shape)}."
        )
    return to_device(_checked_range(lengths.long(), frames, "lengths"), emissions.device)


def padded_targets(
    emissions: Tensor, targets: Sequence[Tensor], blank: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return zero-padded labels [batch, longest or 1] and their counts, on the device."""
    batch, _, classes = emissions.shape
    if len(targets) != batch:
        raise ValueError(f"There are {len(targets)} targets for a batch of {batch} utterances.")
    if not isinstance(targets, PackedTargets):
        targets = PackedTargets(targets)
    padded, used = targets.padded, targets.classes
    if used is None:
        padded = _checked_range(padded, classes - 1, "targets")
    elif used and not 0 <= min(used) <= max(used) < classes:
        raise ValueError(f"targets span {min(used)}..{max(used)}, outside 0..{classes - 1}.")
    elif blank in used:
        raise ValueError(f"A target holds the blank, class {blank}.")
    return to_device(padded, emissions.device), to_device(targets.counts, emissions.device)


def _checked_range(values: Tensor, highest: int, name: str) -> Tensor:
    """Refuse values outside 0..highest. Those on a device are checked there, without a wait."""
    if not values.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(((values >= 0) & (values <= highest)).all(), f"{name} out of range")
        return values.clamp(0, highest).contiguous()
    array = values.numpy()
    if array.size and (array.min() < 0 or array.max() > highest):
        raise ValueError(f"{name} span {array.min()}..{array.max()}, outside 0..{highest}.")
    return values.contiguous()


class PathScores(NamedTuple):
    """A path's score is the sum of its frames' scores and of its transitions."""

    frames: Tensor  # [batch, frames, classes]
    transitions: Tensor | None  # [classes + 1, classes], laid out as in ASG


class Criterion(nn.Module):
    """A loss over emissions [batch, frames, classes], with its decoder.

    Targets are one 1-D tensor of token indices per utterance, and lengths count frames. When both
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
        """Divide each loss by its number of labels. Return the "mean", or with "none" all."""
        if reduction not in ("mean", "none"):
            raise ValueError(f"reduction is {reduction!r}; it must be 'mean' or 'none'.")
        labels, num_labels = labels_of(self, targets, emissions.device)
        losses = self.loss(emissions, labels, lengths) / num_labels
        return losses.mean() if reduction == "mean" else losses

    def pack_batch(
        self, targets: Sequence[Tensor], for_gpu: bool, rounded: bool = False
    ) -> PackedTargets:
        """Do ahead of time all that `forward` would do with these targets on the host."""
        return PackedTargets([self.pack(target) for target in targets], rounded=rounded)

    def viterbi(self, emissions: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
        """Return the tokens on each utterance's best path, on the host."""
        labels, counts = self.decode(emissions, lengths)
        return [
            torch.tensor(self.unpack(row[:count]), dtype=torch.long)
            for row, count in zip(labels.tolist(), counts.tolist())
        ]

    def loss(self, emissions: Tensor, labels: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        """Return one loss for each packed target, not normalised."""
        raise NotImplementedError

    def decode(self, emissions: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return collapsed best paths [batch, frames] and their lengths, on the device."""
        lengths = checked_lengths(emissions, lengths)
        silent = -1 if self.silent is None else self.silent % emissions.shape[-1]
        paths = self.best_paths(emissions, lengths)
        return backend_for("collapse", paths).collapse(paths, lengths, silent)

    def path_scores(self, emissions: Tensor, lengths: Tensor) -> PathScores:
        """Return the scores by which beam search and alignment rank paths."""
        return PathScores(emissions.float().log_softmax(-1), None)

    def best_paths(self, emissions: Tensor, lengths: Tensor) -> Tensor:
        """Return the class of each frame on the best path, [batch, frames]."""
        with torch.no_grad():
            scores, transitions = self.path_scores(emissions, lengths)
        if transitions is None:
            return scores.argmax(-1)
        return backend_for("asg_viterbi", scores).asg_viterbi(scores, transitions.detach(), lengths)

    def lattice(self, target: Tensor) -> Lattice:
        """Build the lattice of the paths that spell a target."""
        return chain(self.pack(target).tolist(), self.silent)

    def min_frames(self, target: Tensor) -> int:
        """Return the fewest frames that can spell this target."""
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
    """Return the packed targets, and the number that each one's loss is divided by."""
    if isinstance(targets, PackedTargets):
        counts = targets.counts
    else:
        targets = [criterion.pack(target) for target in targets]
        counts = torch.tensor([len(labels) for labels in targets])
    return targets, to_device(counts, device).clamp_min(1)
