"""Find ASG's best path and collapse paths as `cpu/viterbi.py` does, one utterance per program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.criteria.kernels.cuda.common import NEVER, block_size
from asr.support.native.operators import operator


def _find_paths(emissions: Tensor, transitions: Tensor, lengths: Tensor, paths: Tensor) -> None:
    batch, frames, classes = emissions.shape
    best, size = emissions.new_empty(emissions.shape, dtype=torch.float64), block_size(classes)
    sizes = frames, classes, size, min(size, max(8192 // size, 1))
    # With one stage, the compiler does not move a load ahead of the barrier that guards it.
    options = {"num_warps": 4 if size <= 32 else 16, "num_stages": 1}
    _viterbi[batch,](emissions, transitions, lengths, best, paths.zero_(), *sizes, **options)


@operator(_find_paths)
def asg_viterbi(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    return lengths.new_empty(emissions.shape[:2])


def _collapse_paths(
    paths: Tensor, lengths: Tensor, dropped: int, labels: Tensor, counts: Tensor
) -> None:
    _collapse[len(paths),](paths, lengths, labels.zero_(), counts, paths.shape[1], dropped, 256)


@operator(_collapse_paths)
def collapse(paths: Tensor, lengths: Tensor, dropped: int) -> tuple[Tensor, Tensor]:
    return paths.new_empty(paths.shape), lengths.new_empty(lengths.shape)


@triton.jit(do_not_specialize=["transitions", "frames"])
def _viterbi(
    emissions: tl.tensor,
    transitions: tl.tensor,
    lengths: tl.tensor,
    best: tl.tensor,
    paths: tl.tensor,
    frames: tl.tensor,
    classes: tl.tensor,
    size: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    b, j = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    length = tl.load(lengths + b)
    emissions += b * frames * classes
    best += b * frames * classes

    start = tl.load(transitions + j, j < classes, NEVER).to(tl.float64)
    first_frame = tl.load(emissions + j, j < classes, 0.0).to(tl.float32).to(tl.float64)
    tl.store(best + j, start + first_frame, j < classes)
    for t in range(1, length):
        tl.debug_barrier()  # Other threads wrote the frame before.
        before = tl.load(best + (t - 1) * classes + j, j < classes, NEVER)
        for first in range(0, classes, rows):
            i = first + tl.arange(0, rows)
            inside = (i < classes)[:, None] & (j < classes)[None, :]
            moves = tl.load(transitions + (1 + i[:, None]) * classes + j[None, :], inside, NEVER)
            x = tl.load(emissions + t * classes + i, i < classes, 0.0).to(tl.float32)
            arriving = tl.max(before[None, :] + moves.to(tl.float64), 1)
            tl.store(best + t * classes + i, arriving + x.to(tl.float64), i < classes)
    tl.debug_barrier()

    onward = tl.zeros((size,), tl.float64)
    for step in range(length):
        frame = length - 1 - step
        scores = tl.load(best + frame * classes + j, j < classes, NEVER) + onward
        # With NaN scores any index may win, and it must still be a class.
        winner = tl.minimum(tl.argmax(scores, 0), classes - 1)
        tl.store(paths + b * frames + frame, winner.to(tl.int64))
        onward = tl.load(transitions + (1 + winner) * classes + j, j < classes, 0.0).to(tl.float64)


@triton.jit(do_not_specialize=["frames", "dropped"])
def _collapse(
    paths: tl.tensor,
    lengths: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    frames: tl.tensor,
    dropped: tl.tensor,
    size: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + b)
    count = tl.zeros((), tl.int32)
    for first in range(0, length, size):
        t = first + tl.arange(0, size)
        label = tl.load(paths + b * frames + t, t < length, 0)
        before = tl.load(paths + b * frames + t - 1, (t > 0) & (t < length), -1)
        keep = (t < length) & (label != before) & (label != dropped)
        positions = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(labels + b * frames + positions, label, keep)
        count += tl.sum(keep.to(tl.int32), 0)
    tl.store(counts + b, count.to(tl.int64))
