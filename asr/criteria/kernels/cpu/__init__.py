"""The criteria as threaded, vectorised numba kernels."""

import torch
from torch import Tensor

from asr.criteria.kernels import asg_parts, reference
from asr.criteria.kernels.cpu import asg_all
from asr.criteria.kernels.cpu.asg_target import sum_target
from asr.criteria.kernels.cpu.ctc_paths import CTCLoss
from asr.criteria.kernels.cpu.viterbi import asg_viterbi, collapse

__all__ = ["asg", "asg_viterbi", "collapse", "ctc"]


def ctc(logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int) -> Tensor:
    differentiate = logits.requires_grad and torch.is_grad_enabled()
    return CTCLoss.apply(logits.float().contiguous(), labels, counts, lengths, blank, differentiate)


def asg(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> Tensor:
    transitions = transitions.to(torch.float32, copy=True)
    moves = transitions.detach().numpy()[1:]
    spread = float(moves.max()) - float(moves.min())
    if spread <= asg_all.MAX_SPREAD:
        sum_all: asg_parts.SumAll = asg_all.sum_all
    elif spread <= asg_parts.MAX_SPREAD:
        sum_all = asg_parts.sum_all_by_products
    else:
        return reference.asg(emissions, transitions, labels, counts, lengths)
    emissions = emissions.float().contiguous()
    return asg_parts.ASGLoss.apply(
        emissions, transitions, labels, counts, lengths, sum_all, sum_target
    )
