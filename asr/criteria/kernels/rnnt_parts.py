"""What all backends share of a transducer's loss: its lattice's arcs, and which cells matter.

A backend's `joiner` gives each cell's scores [batch, frames, steps, 2 + durations]: the log
probabilities of the blank and of the next label, and then the logits of the durations.

An arc of the lattice leads from a cell to a later one. The first `num_blanks` arcs are blanks that
advance by 1, 2, ... frames. The others write the next label, and advance by 0, 1, ... frames. A
path ends with a blank that leads exactly past the last frame.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# The skipped cells together hold at most this share of the gradient of an utterance's logits.
NEGLIGIBLE_SHARE = 1e-4

# Maps arcs, `num_blanks`, counts and lengths to [2, batch, frames + 1, steps] in float64: the
# summed score of the paths from the start to each cell, and that from each cell to the end.
Sweep = Callable[[Tensor, int, Tensor, Tensor], Tensor]


class Joiner(NamedTuple):
    frames: Tensor  # [batch, frames, width]
    predictions: Tensor  # [batch, steps, width], where steps is the most labels + 1
    weight: Tensor  # [classes + durations, width]
    bias: Tensor


def loss(
    backend: Any,
    joiner: Joiner,
    labels: Tensor,
    counts: Tensor,
    lengths: Tensor,
    num_durations: int,
    sigma: float = 0.0,
) -> Tensor:
    """Return each utterance's loss. `labels` is [batch, steps]. RNN-T has no durations."""
    size, steps = joiner.frames.shape[1], labels.shape[1]
    frames_left = (lengths[:, None] - torch.arange(size, device=labels.device))[:, :, None]
    labels_left = (counts[:, None] - torch.arange(steps, device=labels.device))[:, None]
    exists = (frames_left > 0) & (labels_left >= 0)
    scores = backend.joiner(joiner, labels, exists, len(joiner.weight) - num_durations)

    blanks, written = scores[..., :1], scores[..., 1:2]
    if num_durations:
        durations = scores[..., 2:].log_softmax(-1) - sigma
        blanks, written = blanks + durations[..., 1:], written + durations
    advances = torch.arange(written.shape[3], device=labels.device)
    may_write = (labels_left > 0)[..., None] & (advances < frames_left[..., None])
    blanks = blanks.masked_fill(~exists[..., None], -torch.inf)
    arcs = torch.cat([blanks, written.masked_fill(~may_write, -torch.inf)], 3)
    return _PathSum.apply(arcs, blanks.shape[3], counts, lengths, backend.rnnt_sweep)


def arc_steps(num_arcs: int, num_blanks: int) -> list[tuple[int, int]]:
    """Return the frames and the labels by which each arc advances."""
    blanks = [(frames, 0) for frames in range(1, num_blanks + 1)]
    return blanks + [(frames, 1) for frames in range(num_arcs - num_blanks)]


class _PathSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, arcs: Tensor, num_blanks: int, counts: Tensor, lengths: Tensor, sweep: Sweep
    ) -> Tensor:
        sums = sweep(arcs, num_blanks, counts, lengths)
        # The kernels' maximum may drop a NaN, and an utterance without frames has no last blank.
        total = sums[1, :, 0, 0].masked_fill(arcs.isnan().flatten(1).any(1), torch.nan)
        total = total.masked_fill(lengths == 0, -torch.inf)
        ctx.save_for_backward(arcs, sums, total)
        ctx.num_blanks = num_blanks
        return -total.to(arcs.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arcs, (before, after), total = ctx.saved_tensors
        _, size, steps, num_arcs = arcs.shape
        after = F.pad(after, (0, 1, 0, ctx.num_blanks), value=-torch.inf)
        ends = arc_steps(num_arcs, ctx.num_blanks)
        through = torch.stack([after[:, t : t + size, u : u + steps] for t, u in ends], 3)
        total = total.masked_fill(total == -torch.inf, 0)[:, None, None]
        through.add_((before[:, :size] - total)[..., None]).add_(arcs)
        # A subnormal posterior would slow all that follows on a CPU.
        posteriors = F.threshold(through.to(arcs.dtype), -60.0, -torch.inf).exp_()
        return posteriors.mul_(-gradient[:, None, None, None]), None, None, None, None


def cells_that_matter(scores: Tensor, gradient: Tensor, exists: Tensor) -> Tensor:
    """Mark the cells whose logits' gradient is not negligible, given that of their scores.

    The scores are enough to tell the L1 norm of that gradient. Each utterance is judged by itself,
    so that its gradient does not depend on its batch.
    """
    probabilities, picked = scores[..., :2].exp(), gradient[..., :2]
    total = picked.sum(3, keepdim=True)
    others = total[..., 0].abs() * (1 - probabilities.sum(3)).clamp_min(0)
    norms = (picked - total * probabilities).abs().sum(3) + others + gradient[..., 2:].abs().sum(3)
    mean = norms.sum((1, 2), keepdim=True) / exists.sum((1, 2), keepdim=True).clamp_min(1)
    return exists & ~(norms <= NEGLIGIBLE_SHARE * mean)  # This keeps a NaN.
