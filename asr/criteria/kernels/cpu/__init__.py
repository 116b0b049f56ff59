"""Compute the criteria with threaded, vectorised numba kernels."""

import torch
from torch import Tensor

from asr.criteria.kernels import asg_parts, reference
from asr.criteria.kernels.cpu import asg_all, asg_products
from asr.criteria.kernels.cpu.asg_target import sum_target
from asr.criteria.kernels.cpu.ctc_paths import CTCLoss
from asr.criteria.kernels.cpu.lattice_paths import LatticeSum
from asr.criteria.kernels.cpu.rnnt_joiner import joiner
from asr.criteria.kernels.cpu.rnnt_paths import rnnt_sweep
from asr.criteria.kernels.cpu.viterbi import asg_viterbi, collapse
from asr.criteria.lattice import PackedLattice
from asr.support.native import gpu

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
    differentiate = logits.requires_grad and torch.is_grad_enabled()
    return CTCLoss.apply(logits.float().contiguous(), labels, counts, lengths, blank, differentiate)


def asg(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> Tensor:
    transitions = transitions.to(torch.float32, copy=True)
    if not (sum_all := _exact_sum(transitions)):
        return reference.asg(emissions, transitions, labels, counts, lengths)
    emissions = emissions.float().contiguous()
    return asg_parts.ASGLoss.apply(
        emissions, transitions, labels, counts, lengths, sum_all, sum_target
    )


def sum_paths(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    if not (sum_all := _exact_sum(transitions)):
        return reference.sum_paths(emissions, transitions, lengths)
    return asg_parts.PathSum.apply(emissions, transitions, lengths, sum_all)


def sum_lattice(scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor) -> Tensor:
    return LatticeSum.apply(scores.contiguous(), arcs.float().contiguous(), lattice, lengths)


def _exact_sum(transitions: Tensor) -> asg_parts.SumAll | None:
    """Return the fastest sum over all paths that is exact for these transitions, or None."""
    moves = transitions.detach().numpy()[1:]
    spread = float(moves.max()) - float(moves.min())
    if spread <= asg_all.MAX_SPREAD:
        return asg_all.sum_all
    if spread <= asg_products.MAX_SPREAD:
        return asg_products.sum_all
    gpu.fall_back("asg", f"its transitions spread over more than {asg_products.MAX_SPREAD:g}.")
    return None
