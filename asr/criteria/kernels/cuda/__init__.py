"""Compute the criteria with Triton kernels, each behind a `torch.library` operator.

No kernel uses atomics, so every run gives the same bits. Recursions keep their state in registers
and shift it with `tl.gather`; Viterbi, `asg_wide` and RNN-T share values through memory.
"""

from torch import Tensor

from asr.criteria.kernels import asg_parts
from asr.criteria.kernels.cuda import asg_all, asg_wide, ctc_paths, viterbi
from asr.criteria.kernels.cuda.asg_target import sum_target
from asr.criteria.kernels.cuda.lattice_paths import LatticeSum
from asr.criteria.kernels.cuda.rnnt_joiner import joiner
from asr.criteria.kernels.cuda.rnnt_paths import rnnt_sweep
from asr.criteria.kernels.cuda.viterbi import collapse
from asr.criteria.lattice import PackedLattice

__all__ = [
    "asg",
    "asg_viterbi",
    "collapse",
    "ctc",
    "joiner",
    "rnnt_sweep",
    "sum_lattice",
    "sum_paths",
]


def ctc(logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int) -> Tensor:
    return ctc_paths.ctc(logits, labels, counts, lengths, blank)[0]


def asg(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> Tensor:
    sum_all = _sum_all_for(emissions)
    return asg_parts.ASGLoss.apply(
        emissions.contiguous(), transitions, labels, counts, lengths, sum_all, sum_target
    )


def sum_paths(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    return asg_parts.PathSum.apply(emissions, transitions, lengths, _sum_all_for(emissions))


def sum_lattice(scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor) -> Tensor:
    return LatticeSum.apply(scores, arcs.float(), lattice, lengths)


def asg_viterbi(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    return viterbi.asg_viterbi(emissions, transitions.float(), lengths)


def _sum_all_for(emissions: Tensor) -> asg_parts.SumAll:
    return asg_all.sum_all if emissions.shape[2] <= asg_all.MAX_CLASSES else asg_wide.sum_all
