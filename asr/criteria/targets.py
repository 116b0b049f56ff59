"""A batch's targets, made ready for the kernels ahead of the step."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr.criteria.lattice import PackedLattice


def rounded_width(count: int) -> int:
    """The most labels or states that fit the same block of a GPU's kernel as `count` do."""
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
        """A copy with this function applied to each tensor, such as to pin it."""
        mapped = copy.copy(self)
        mapped.counts, mapped.padded = function(self.counts), function(self.padded)
        mapped.lattice = self.lattice and PackedLattice(*map(function, self.lattice))
        return mapped
