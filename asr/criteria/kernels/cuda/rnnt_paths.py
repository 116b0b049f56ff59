"""Sum over the paths of a transducer's lattice, one diagonal of cells after another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.criteria.kernels.cuda import common
from asr.criteria.kernels.cuda.common import NEVER, log_add
from asr.support.native.operators import operator


def _launch(arcs: Tensor, num_blanks: int, counts: Tensor, lengths: Tensor, sums: Tensor) -> None:
    batch, frames, steps, num_arcs = arcs.shape
    size = common.block_size(steps)
    sizes = frames, steps, num_arcs, num_blanks, size
    sums.fill_(-torch.inf)
    _sweep[batch, 2](arcs, counts, lengths, sums, *sizes, num_warps=common.warps_for(size))


@operator(_launch)
def rnnt_sweep(arcs: Tensor, num_blanks: int, counts: Tensor, lengths: Tensor) -> Tensor:
    batch, frames, steps, _ = arcs.shape
    return arcs.new_empty(2, batch, frames + 1, steps, dtype=torch.float64)


@triton.jit(do_not_specialize=["frames", "steps"])
def _sweep(
    arcs: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    sums: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    num_arcs: tl.constexpr,
    num_blanks: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Each cell sums over its arcs from earlier cells, or in the second program to later ones."""
    b, backwards, u = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, size)
    count, length = tl.load(counts + b), tl.load(lengths + b)
    arcs += b * frames * steps * num_arcs
    sums += (backwards * tl.num_programs(0) + b) * (frames + 1) * steps
    direction = 2 * backwards - 1
    tl.store(sums + backwards * (length * steps + count), 0.0)
    for done in range(1, length + count + 1):
        tl.debug_barrier()  # Other threads have written the diagonals before.
        t = backwards * (length + count) - direction * done - u
        inside = (u <= count) & (t >= 0) & (t <= length)
        total = tl.full((size,), NEVER, tl.float64)
        for arc in tl.static_range(num_arcs):
            other_t = t + direction * (arc + 1 if arc < num_blanks else arc - num_blanks)
            other_u = u + direction * (0 if arc < num_blanks else 1)
            first_t, first_u = tl.minimum(t, other_t), tl.minimum(u, other_u)
            exists = inside & (first_t >= 0) & (first_t < length) & (other_t <= length)
            exists = exists & (first_u >= 0) & (other_u <= count)
            score = tl.load(arcs + (first_t * steps + first_u) * num_arcs + arc, exists, NEVER)
            other = tl.load(sums + other_t * steps + other_u, exists, NEVER)
            total, _ = log_add(total, other + score.to(tl.float64))
        tl.store(sums + t * steps + u, total, inside)
