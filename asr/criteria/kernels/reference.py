"""Compute the criteria in plain PyTorch, as float64 log-domain recursions.

They run on any device and never read a value on the host.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asr.criteria.kernels.rnnt_parts import Joiner, arc_steps
from asr.criteria.lattice import NONE, PackedLattice
from asr.support.native.gpu import to_device

# Stands in for -inf, whose log-sum-exp has a NaN gradient.
_IMPOSSIBLE = -1e100
_TILE_LOGITS = 2**24


def ctc(logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Return CTC's losses. A path may skip from state s - 2 to s only if their labels differ.

    alpha[t, s] = log_prob[t, state s] + logsumexp(alpha[t - 1, (s, s - 1, s - 2)])
    """
    log_probs = _scores(logits, lengths).log_softmax(-1)
    states = labels.new_full((len(labels), 2 * labels.shape[1] + 1), blank)
    states[:, 1::2] = labels
    no_skip = states == F.pad(states, (2, 0), value=blank)[:, :-2]
    emitted = log_probs.gather(2, states[:, None].expand(-1, logits.shape[1], -1))

    alpha = _before_first_frame(states)
    for frame, scores in enumerate(emitted.unbind(1)):
        skip = _shift(alpha, 2).masked_fill(no_skip, _IMPOSSIBLE)
        following = scores + torch.stack([alpha, _shift(alpha, 1), skip]).logsumexp(0)
        alpha = torch.where(frame < lengths[:, None], following, alpha)
    # A path ends on the last blank or on the label before it.
    ending = torch.logaddexp(alpha, _shift(alpha, 1)).gather(1, 2 * counts[:, None])[:, 0]
    return _finish(-ending, logits)


def asg(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> Tensor:
    """Return the score of all paths minus the score of the target's paths.

    aligned[t, s] = x[t, label s] + logaddexp(aligned[t - 1, s] + stay,
                                              aligned[t - 1, s - 1] + enter)
    """
    scores = _scores(emissions, lengths)
    start, moves = transitions.double().clamp_min(_IMPOSSIBLE).split([1, emissions.shape[2]])
    # State 0 stands for the time before the first label, and no frame may stay in it.
    stay = F.pad(moves[labels, labels], (1, 0), value=_IMPOSSIBLE)
    enter = torch.cat([start[0, labels[:, :1]], moves[labels[:, 1:], labels[:, :-1]]], 1)
    enter = F.pad(enter, (1, 0))
    emitted = F.pad(scores.gather(2, labels[:, None].expand(-1, scores.shape[1], -1)), (1, 0))

    aligned = _before_first_frame(stay)
    for frame, emission in enumerate(emitted.unbind(1)):
        arriving = torch.stack([aligned + stay, _shift(aligned, 1) + enter]).logsumexp(0)
        aligned = torch.where(frame < lengths[:, None], emission + arriving, aligned)
    total = sum_paths(emissions, transitions, lengths)
    return _finish(total - aligned.gather(1, counts[:, None])[:, 0], emissions)


def sum_paths(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """Sum all paths: full[t, i] = x[t, i] + logsumexp over j of (full[t - 1, j] + move[i, j])."""
    start, moves = transitions.double().clamp_min(_IMPOSSIBLE).split([1, emissions.shape[2]])
    full = start.expand(len(emissions), -1)
    for frame, scores in enumerate(_scores(emissions, lengths).unbind(1)):
        arriving = (full[:, None] + moves).logsumexp(-1) if frame else full
        full = torch.where(frame < lengths[:, None], scores + arriving, full)
    return torch.where(lengths > 0, full.logsumexp(-1), 0)


def sum_lattice(scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor) -> Tensor:
    """Sum by alpha[t, s] = x[t, label s] + logsumexp_k(alpha[t - 1, source k] + arc[k, s])."""
    labels, sources, starts, ends = (to_device(part, scores.device) for part in lattice[:4])
    emitted = _scores(scores, lengths).gather(2, labels[:, None].expand(-1, scores.shape[1], -1))
    arcs = arcs.double().masked_fill(sources == NONE, _IMPOSSIBLE)
    indices = sources.long().clamp_min(0).flatten(1)
    alpha = arcs.new_zeros(labels.shape).masked_fill(~starts, _IMPOSSIBLE)
    for frame, emission in enumerate(emitted.unbind(1)):
        arriving = (alpha.gather(1, indices).view_as(arcs) + arcs).logsumexp(1) if frame else alpha
        alpha = torch.where(frame < lengths[:, None], emission + arriving, alpha)
    total = alpha.masked_fill(~ends, _IMPOSSIBLE).logsumexp(1) + emitted[:, :0].sum((1, 2))
    return total.masked_fill((total < _IMPOSSIBLE / 2) | (lengths == 0), -torch.inf)


def joiner(inputs: Joiner, labels: Tensor, exists: Tensor, classes: int) -> Tensor:
    """Score all cells, a few frames at a time. The backward pass runs each tile again."""
    dtype = torch.promote_types(inputs.frames.dtype, torch.float32)
    frames, predictions, weight, bias = (tensor.to(dtype) for tensor in inputs)
    frames = frames.masked_fill(~exists.any(2)[..., None], 0)
    predictions = predictions.masked_fill(~exists.any(1)[..., None], 0)
    picks = torch.stack([torch.full_like(labels, classes - 1), labels], 2)[:, None]

    def scores(part: Tensor) -> Tensor:
        logits = F.linear((part[:, :, None] + predictions[:, None]).relu(), weight, bias)
        log_probs = logits[..., :classes].log_softmax(3)
        picked = log_probs.gather(3, picks.expand(-1, part.shape[1], -1, -1))
        return torch.cat([picked, logits[..., classes:]], 3)

    parts = frames.split(max(_TILE_LOGITS // max(labels.numel() * len(weight), 1), 1), 1)
    tiles = [checkpoint(scores, x, use_reentrant=False, preserve_rng_state=False) for x in parts]
    return torch.cat(tiles, 1)


def rnnt_sweep(arcs: Tensor, num_blanks: int, counts: Tensor, lengths: Tensor) -> Tensor:
    """Each arc leads to a later diagonal of cells, so all of a diagonal is summed at once."""
    batch, size, steps, num_arcs = arcs.shape
    u, rows = torch.arange(steps, device=arcs.device), torch.arange(batch, device=arcs.device)
    diagonals = torch.arange(size + 1, device=arcs.device)[:, None] + u
    total, moves = size + steps, arc_steps(num_arcs, num_blanks)
    skewed = arcs.new_full((batch, total, steps, num_arcs), -torch.inf, dtype=torch.float64)
    skewed[:, diagonals[:-1], u] = arcs.double()
    sums = skewed.new_full((2, batch, total + num_arcs, steps + 1), -torch.inf)
    before, after = sums
    before[:, 0, 0].zero_()
    after[rows, lengths + counts, counts] = sums.new_zeros(())
    for n in range(total):
        back = total - 1 - n
        for arc, (frames, labels) in enumerate(moves):
            columns, ahead = slice(labels, labels + steps), frames + labels
            reached, left = before[:, n + ahead, columns], after[:, back, :steps]
            reached.copy_(reached.logaddexp(before[:, n, :steps] + skewed[:, n, :, arc]))
            left.copy_(left.logaddexp(after[:, back + ahead, columns] + skewed[:, back, :, arc]))
    return sums[:, :, diagonals, u]


def asg_viterbi(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """Trace best[t, i] = x[t, i] + max over j of (best[t - 1, j] + move[i, j]); low j wins ties."""
    batch, frames, _ = emissions.shape
    scores, transitions = _scores(emissions, lengths), transitions.double()
    best = transitions[0].expand(batch, -1)
    origins = []
    for frame in range(frames):
        arriving, origin = (best[:, None] + transitions[1:]).max(-1)
        following = scores[:, frame] + (arriving if frame else best)
        best = torch.where(frame < lengths[:, None], following, best)
        origins.append(origin)

    paths = lengths.new_zeros(batch, frames)
    current = best.argmax(-1)
    for frame in reversed(range(frames)):
        active = frame < lengths
        paths[:, frame] = current * active
        current = torch.where(active, origins[frame].gather(1, current[:, None])[:, 0], current)
    return paths


def collapse(paths: Tensor, lengths: Tensor, dropped: int) -> tuple[Tensor, Tensor]:
    """Return each run's label, padded, and their counts, leaving out the class `dropped`."""
    frames = paths.shape[1]
    keep = (paths != F.pad(paths, (1, 0), value=-1)[:, :-1]) & (paths != dropped)
    keep &= torch.arange(frames, device=paths.device) < lengths[:, None]
    # What is not kept lands in a spare last column.
    indices = torch.where(keep, keep.cumsum(1) - 1, frames)
    labels = paths.new_zeros(len(paths), frames + 1).scatter_(1, indices, paths)
    return labels[:, :frames], keep.sum(1)


def _scores(emissions: Tensor, lengths: Tensor) -> Tensor:
    padding = torch.arange(emissions.shape[1], device=emissions.device) >= lengths[:, None]
    return emissions.double().masked_fill(padding[..., None], 0).clamp_min(_IMPOSSIBLE)


def _before_first_frame(states: Tensor) -> Tensor:
    alpha = torch.full_like(states, _IMPOSSIBLE, dtype=torch.float64)
    return F.pad(alpha[:, 1:], (1, 0))


def _shift(alpha: Tensor, steps: int) -> Tensor:
    return F.pad(alpha, (steps, 0), value=_IMPOSSIBLE)[:, :-steps]


def _finish(losses: Tensor, emissions: Tensor) -> Tensor:
    losses = losses + emissions[:, :0].sum((1, 2))  # Stays differentiable with no frames at all.
    losses = losses.masked_fill(losses > -_IMPOSSIBLE / 2, torch.inf)
    return losses.to(torch.promote_types(emissions.dtype, torch.float32))
