"""The criteria as Triton kernels.

No kernel uses atomics, so every run gives the same bits. Recursions keep their state in registers
and shift it with `tl.gather`; only Viterbi passes values between threads through memory.
"""

from torch import Tensor

from asr.criteria.kernels import asg_parts
from asr.criteria.kernels.cuda import asg_all
from asr.criteria.kernels.cuda.asg_target import sum_target
from asr.criteria.kernels.cuda.common import on_device_of
from asr.criteria.kernels.cuda.ctc_paths import CTCLoss
from asr.criteria.kernels.cuda.lattice_paths import LatticeSum
from asr.criteria.kernels.cuda.viterbi import asg_viterbi, collapse
from asr.criteria.lattice import Lattice

__all__ = ["asg", "asg_viterbi", "collapse", "ctc", "sum_lattice", "sum_paths"]


def ctc(logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int) -> Tensor:
    with on_device_of(logits):
        return CTCLoss.apply(logits.contiguous(), labels, counts, lengths, blank)


def asg(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> Tensor:
    sum_all = _sum_all_for(emissions)
    with on_device_of(emissions):
        return asg_parts.ASGLoss.apply(
            emissions.contiguous(), transitions, labels, counts, lengths, sum_all, sum_target
        )


def sum_paths(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    with on_device_of(emissions):
        return asg_parts.PathSum.apply(emissions, transitions, lengths, _sum_all_for(emissions))


def sum_lattice(scores: Tensor, arcs: Tensor, lattice: Lattice, lengths: Tensor) -> Tensor:
    with on_device_of(scores):
        return LatticeSum.apply(scores, arcs.float(), lattice, lengths)


def _sum_all_for(emissions: Tensor) -> asg_parts.SumAll:
    small = emissions.shape[2] <= asg_all.MAX_CLASSES
    return asg_all.sum_all if small else asg_parts.sum_all_by_products
