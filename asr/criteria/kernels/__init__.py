"""Choose the kernels for a tensor: numba on a CPU, Triton on a GPU, else the reference."""

import functools
import warnings
from typing import Protocol

import torch
from torch import Tensor

from asr.criteria.kernels import cpu, reference
from asr.criteria.kernels.self_check import check_against_reference
from asr.criteria.lattice import Lattice

# A Triton program keeps a whole target's states in its registers.
MAX_GPU_LABELS = 4095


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
        self, scores: Tensor, arcs: Tensor, lattice: Lattice, lengths: Tensor
    ) -> Tensor:
        """Likewise of a lattice's paths, or -inf. `arcs` scores each of its `sources`."""

    def asg_viterbi(self, emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor: ...

    def collapse(self, paths: Tensor, lengths: Tensor, dropped: int) -> tuple[Tensor, Tensor]: ...


def backend_for(emissions: Tensor, labels: Tensor | None = None) -> Backend:
    # Whoever passes float64 wants float64 throughout, which only the reference gives.
    if emissions.dtype == torch.float64 or emissions.numel() == 0:
        return reference
    if emissions.is_cpu:
        return cpu
    if emissions.is_cuda and (labels is None or labels.shape[1] <= MAX_GPU_LABELS):
        return checked_triton(emissions.device)
    return reference


@functools.cache
def checked_triton(device: torch.device) -> Backend:
    """The Triton kernels if they compile here and match the reference, else the reference."""
    try:
        from asr.criteria.kernels import cuda

        check_against_reference(cuda, device)
    except Exception as error:  # Triton raises many kinds, from import to launch.
        warnings.warn(
            f"The Triton kernels failed their check on {device}, so the criteria use the slower "
            f"PyTorch reference. {type(error).__name__}: {error}",
            stacklevel=2,
        )
        return reference
    return cuda
