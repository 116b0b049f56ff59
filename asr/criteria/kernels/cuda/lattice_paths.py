"""Sum over a lattice's paths, by the recursion of `cpu/lattice_paths.py`.

One kernel sweeps forwards over each state's sources, and backwards over its successors. The
posteriors then follow from the two sweeps, in PyTorch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.criteria.kernels.cuda.common import NEVER, block_size, log_add, warps_for
from asr.criteria.kernels.picking import add_at
from asr.criteria.lattice import NONE, PackedLattice
from asr.support.native.gpu import to_device
from asr.support.native.operators import operator


class LatticeSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor
    ) -> Tensor:
        labels, sources, starts, ends, exits = (
            to_device(part, scores.device).long() for part in (*lattice[:4], lattice.exits)
        )
        batch, frames, classes = scores.shape
        states = labels.shape[1]
        emitted = scores.gather(2, labels[:, None].expand(-1, frames, -1))
        successors = torch.where(exits == NONE, NONE, exits % states)
        leaving = arcs.flatten(1).gather(1, exits.clamp_min(0).flatten(1)).view_as(exits)
        alpha = lattice_sweep(emitted, sources, arcs, starts, lengths, False) + emitted
        beta = lattice_sweep(emitted, successors, leaving, ends, lengths, True)

        total = (alpha[:, 0] + beta[:, 0]).logsumexp(1).masked_fill(lengths == 0, -torch.inf)
        beta -= total.masked_fill(total == -torch.inf, torch.inf)[:, None, None]
        occupancy = (alpha + beta).exp().float().transpose(1, 2).flatten(0, 1)
        rows = (labels + classes * torch.arange(batch, device=labels.device)[:, None]).flatten()
        grad_scores = add_at(scores.new_zeros(batch * classes, frames), rows, occupancy)
        grad_arcs = torch.zeros_like(arcs)
        if ctx.needs_input_grad[1]:
            after = beta[:, 1:] + emitted[:, 1:]
            for k, source in enumerate(sources.unbind(1)):
                before = alpha[:, :-1].gather(2, source.clamp_min(0)[:, None].expand_as(after))
                uses = (before + arcs[:, k, None] + after).exp().sum(1)
                grad_arcs[:, k] = uses.masked_fill(source == NONE, 0)
        ctx.save_for_backward(grad_scores.view(batch, classes, frames).transpose(1, 2), grad_arcs)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        grad_scores, grad_arcs = ctx.saved_tensors
        weights = weights.float()[:, None, None]
        return grad_scores * weights, grad_arcs * weights, None, None


def _sweep(emitted: Tensor, links: Tensor, *rest: Any) -> None:
    arcs, first, lengths, backwards, arriving = rest
    batch, frames, states = emitted.shape
    inputs, size = (emitted, links, arcs, first, lengths), block_size(states)
    sizes = frames, states, links.shape[1], backwards, size
    _arrive[batch,](*inputs, arriving.fill_(-torch.inf), *sizes, num_warps=warps_for(size))


@operator(_sweep)
def lattice_sweep(
    emitted: Tensor, links: Tensor, arcs: Tensor, first: Tensor, lengths: Tensor, backwards: bool
) -> Tensor:
    """Allocate [batch, frames, states] for the paths' scores before each frame's emission."""
    return emitted.new_empty(emitted.shape, dtype=torch.float64)


@triton.jit(do_not_specialize=["frames", "states", "num_arcs"])
def _arrive(
    emitted: tl.tensor,
    links: tl.tensor,
    arcs: tl.tensor,
    first: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    frames: tl.tensor,
    states: tl.tensor,
    num_arcs: tl.tensor,
    backwards: tl.constexpr,
    size: tl.constexpr,
) -> None:
    b, s = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    length, inside = tl.load(lengths + b), s < states
    arriving = tl.where(tl.load(first + b * states + s, inside, 0) != 0, 0.0, NEVER).to(tl.float64)
    for step in range(length):
        t = length - 1 - step if backwards else step
        offsets = (b * frames + t) * states + s
        tl.store(out + offsets, arriving, inside)
        alpha = arriving + tl.load(emitted + offsets, inside, 0.0).to(tl.float64)
        arriving = tl.full((size,), NEVER, tl.float64)
        for k in range(num_arcs):
            row = (b * num_arcs + k) * states + s
            link = tl.load(links + row, inside, -1).to(tl.int32)
            score = tl.gather(alpha, tl.maximum(link, 0), 0) + tl.load(arcs + row, inside, 0.0)
            arriving = log_add(arriving, tl.where(link >= 0, score, NEVER))[0]
