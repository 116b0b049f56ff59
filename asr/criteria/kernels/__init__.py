"""Choose the kernels for a tensor: numba on a CPU, Triton on a GPU, else the reference."""

from typing import Protocol

import torch
from torch import Tensor

from asr.criteria.kernels import cpu, reference, self_check
from asr.criteria.kernels.rnnt_parts import Joiner
from asr.criteria.lattice import PackedLattice
from asr.support.native import gpu, jit

MAX_LABELS = 4095  # A Triton program keeps a whole target's states in its registers.


class Backend(Protocol):
    """A backend runs the criteria's kernels.

    Labels are [batch, longest]; `counts` (of labels) and `lengths` (in frames) are [batch]. All
    are long tensors on the emissions' device, and within range.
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
        """Return the log-sum-exp score of all paths, [batch] in float64."""

    def sum_lattice(
        self, scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor
    ) -> Tensor:
        """Return the log-sum-exp of a lattice's paths, or -inf. `arcs` scores its `sources`."""

    def joiner(self, inputs: Joiner, labels: Tensor, exists: Tensor, classes: int) -> Tensor:
        """Return the scores of a transducer's cells. Those that do not exist have no meaning."""

    def rnnt_sweep(self, arcs: Tensor, num_blanks: int, counts: Tensor, lengths: Tensor) -> Tensor:
        """Sum over the paths to and from each cell, as `rnnt_parts.Sweep` describes."""

    def asg_viterbi(self, emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor: ...

    def collapse(self, paths: Tensor, lengths: Tensor, dropped: int) -> tuple[Tensor, Tensor]: ...


def backend_for(kernel: str, scores: Tensor, width: int = 1) -> Backend:
    """Return the backend for `kernel`. `width` is a row's padded number of labels or states."""
    # Only the reference computes in float64 throughout.
    if scores.dtype == torch.float64 or scores.numel() == 0:
        return reference
    if not gpu.takes_triton(scores):
        return cpu if scores.is_cpu and jit.can_launch() else reference
    if width > MAX_LABELS:
        gpu.fall_back(kernel, f"a target has over {MAX_LABELS:,} labels. Lower data.max_duration.")
        return reference
    passes = gpu.passes_self_check(
        kernel,
        scores,
        variant=lambda: self_check.variant_of(kernel, scores, width),
        check=lambda backward: self_check.check(kernel, _triton(), scores, width, backward),
    )
    return _triton() if passes else reference


def _triton() -> Backend:
    from asr.criteria.kernels import cuda

    return cuda
