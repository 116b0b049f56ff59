"""Choose the kernels for a tensor: numba on a CPU, Triton on a GPU, else the reference."""

from typing import Protocol

import torch
from torch import Tensor

from asr.criteria.kernels import checked, cpu, reference
from asr.criteria.lattice import PackedLattice
from asr.support.native import gpu, jit


class Backend(Protocol):
    """Labels are [batch, longest]; `counts` (of labels) and `lengths` (in frames) are [batch].

    All are long tensors on the emissions' device, and within range.
    """

    def ctc(
        self, logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int
    ) -> Tensor: ...

    def asg(
        self,
        emissions: Tensor,
        transitions: Tensor,
        labels: Tensor,
        counts: Tensor,
        lengths: Tensor,
    ) -> Tensor: ...

    def sum_paths(self, emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
        """The log-sum-exp score of all paths, [batch] in float64."""

    def sum_lattice(
        self, scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor
    ) -> Tensor:
        """Likewise of a lattice's paths, or -inf. `arcs` scores each of its `sources`."""

    def asg_viterbi(self, emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor: ...

    def collapse(self, paths: Tensor, lengths: Tensor, dropped: int) -> tuple[Tensor, Tensor]: ...


def backend_for(emissions: Tensor) -> Backend:
    # Whoever passes float64 wants float64 throughout, which only the reference gives.
    if emissions.dtype == torch.float64 or emissions.numel() == 0:
        return reference
    if gpu.takes_triton(emissions):
        return checked
    return cpu if emissions.is_cpu and jit.can_launch() else reference
