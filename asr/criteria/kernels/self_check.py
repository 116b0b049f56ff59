"""Compare a kernel with the reference on a tiny ragged batch of a real call's types and sizes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from asr.criteria.kernels import reference, rnnt_parts
from asr.criteria.lattice import Lattice, chain
from asr.support.native.gpu import assert_matches

_LABELS = 40  # This is more than one warp holds.
_MANY_CLASSES = 128  # Beyond these, the reference's sum over all paths gets only a few frames.


def variant_of(name: str, scores: Tensor, width: int) -> Hashable:
    """Return what selects a compiled kernel. Blocks are powers of two from 32; CTC adds a state."""
    return (
        scores.dtype,
        scores.shape[2:],
        max(width if name == "ctc" else width - 1, 31).bit_length(),
    )


def check(name: str, backend: Any, scores: Tensor, width: int, backward: bool = True) -> None:
    """Raise AssertionError if the backend's results differ from the reference's."""
    results = _results(name, backend, scores, width, scores.device, backward)
    expected = _results(name, reference, scores, width, torch.device("cpu"), backward)
    assert_matches(results, expected, scores.dtype)


def _results(
    name: str, backend: Any, like: Tensor, width: int, device: torch.device, backward: bool
) -> list[Tensor]:
    generator, classes = torch.Generator().manual_seed(0), like.shape[2] if like.dim() > 2 else 3
    has_moves = name not in ("ctc", "rnnt", "sum_lattice", "collapse")
    max_labels = min(width, 2 if has_moves and classes > _MANY_CLASSES else _LABELS)
    frames = 2 * max_labels + 3

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    lengths = torch.tensor([frames, 4, 1], device=device)
    if name == "collapse":
        paths = torch.randint(classes, (3, frames), generator=generator).to(device)
        return list(backend.collapse(paths, lengths, 1))

    labels = torch.randint(max(classes - 1, 1), (3, width), generator=generator)
    counts = [max_labels, 1, min(max_labels, 2)]  # The last target does not fit its one frame.
    targets = labels.to(device), torch.tensor(counts, device=device)
    inputs = [normal(3, frames, classes, dtype=like.dtype)]
    if has_moves:
        inputs.append(normal(classes + 1, classes))
    if name == "asg_viterbi":
        return [backend.asg_viterbi(*(tensor.detach() for tensor in inputs), lengths)]
    if name == "ctc":
        sums = backend.ctc(*inputs, *targets, lengths, classes - 1)
    elif name == "rnnt":  # The third axis is the joiner's width. Its weight has as many classes.
        shapes = (3, width, classes), (classes + 4, classes), (classes + 4,)
        inputs += [normal(*shape, dtype=like.dtype) for shape in shapes]
        joiner = rnnt_parts.Joiner(inputs[0], inputs[1], inputs[2] / classes**0.5, inputs[3])
        cells = targets[0], targets[1].clamp(max=width - 1), lengths
        sums = sum(rnnt_parts.loss(backend, joiner, *cells, durations) for durations in (0, 3))
    elif name == "asg":
        sums = backend.asg(*inputs, *targets, lengths)
    elif name == "sum_paths":
        sums = backend.sum_paths(*inputs, lengths)
    else:
        chains = [chain(row[:count].tolist(), blank=None) for row, count in zip(labels, counts)]
        lattice = Lattice.stack(chains, states=width).packed(with_exits=True)
        inputs.append(normal(*lattice.sources.shape))
        sums = backend.sum_lattice(*inputs, lattice, lengths)
    if not backward:
        return [sums.detach()]
    weights = torch.tensor([1.0, 0.5, 2.0]).to(sums)
    return [sums.detach(), *torch.autograd.grad(sums, inputs, weights)]
