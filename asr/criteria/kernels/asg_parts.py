"""Derive ASG's loss and gradients from its two sums over paths, on any backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.criteria.kernels.picking import add_at


class AllPaths(NamedTuple):
    score: Tensor  # [batch], float64
    occupancy: Tensor  # [batch, frames, classes]: each class's posterior, zero in the padding
    # Takes a weight per utterance, and returns each move's weighted expected count [to, from].
    count_moves: Callable[[Tensor], Tensor]


class TargetPaths(NamedTuple):
    score: Tensor  # [batch], float64; -inf if the target does not fit
    occupancy: Tensor  # [batch, frames, classes]
    stays: Tensor  # [batch, labels]: the expected frames of each label after its first


SumAll = Callable[[Tensor, Tensor, Tensor], AllPaths]
SumTarget = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], TargetPaths]


class ASGLoss(torch.autograd.Function):
    """Each gradient is an expected count over all paths minus that over the target's paths."""

    @staticmethod
    def forward(
        ctx: Any,
        emissions: Tensor,
        transitions: Tensor,
        labels: Tensor,
        counts: Tensor,
        lengths: Tensor,
        sum_all: SumAll,
        sum_target: SumTarget,
    ) -> Tensor:
        transitions = transitions.float().contiguous()
        with _without_autocast(emissions):
            all_paths = sum_all(emissions, transitions, lengths)
            target = sum_target(emissions, transitions, labels, counts, lengths)
        losses = (all_paths.score - target.score).float()
        occupancy = all_paths.occupancy.sub_(target.occupancy)
        ctx.save_for_backward(losses, occupancy, target.stays, labels, counts)
        ctx.count_moves = all_paths.count_moves
        ctx.dtype = emissions.dtype
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        losses, occupancy, stays, labels, counts = ctx.saved_tensors
        weights = weights.masked_fill(losses == torch.inf, 0)
        grad_emissions = occupancy * weights[:, None, None]
        grad_transitions = None
        if ctx.needs_input_grad[1]:
            with _without_autocast(weights):
                moves = ctx.count_moves(weights).float()
            _subtract_target_moves(moves, stays, labels, counts, weights)
            # A path's first label is its class in the first frame.
            grad_transitions = torch.cat([grad_emissions[:, :1].sum(0), moves])
        return grad_emissions.to(ctx.dtype), grad_transitions, None, None, None, None, None


class PathSum(torch.autograd.Function):
    """This function sums over all paths, without ASG's sum over the target's paths."""

    @staticmethod
    def forward(
        ctx: Any, emissions: Tensor, transitions: Tensor, lengths: Tensor, sum_all: SumAll
    ) -> Tensor:
        with _without_autocast(emissions):
            paths = sum_all(emissions.contiguous(), transitions.float().contiguous(), lengths)
        ctx.save_for_backward(paths.occupancy)
        ctx.count_moves = paths.count_moves
        return paths.score

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        grad_emissions = ctx.saved_tensors[0] * weights.float()[:, None, None]
        with _without_autocast(weights):
            moves = ctx.count_moves(weights.float()).float()
        return grad_emissions, torch.cat([grad_emissions[:, :1].sum(0), moves]), None, None


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def _subtract_target_moves(
    moves: Tensor, stays: Tensor, labels: Tensor, counts: Tensor, weights: Tensor
) -> None:
    # Every path of the target moves from each label to the next exactly once.
    entries = torch.arange(1, labels.shape[1], device=labels.device) < counts[:, None]
    amounts = torch.cat([stays, entries.float()], 1) * -weights[:, None]
    classes = len(moves)
    indices = torch.cat([labels * (classes + 1), labels[:, 1:] * classes + labels[:, :-1]], 1)
    add_at(moves.view(-1), indices.flatten(), amounts.flatten())
