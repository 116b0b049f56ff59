"""The criteria's Triton kernels share these helpers."""

import triton
import triton.language as tl

from asr.support.native.gpu import power_of_two

NEVER = tl.constexpr(float("-inf"))
# Stands in for -inf in ASG's sums, where the difference of two would be NaN.
FLOOR = tl.constexpr(-1e30)


def block_size(count: int) -> int:
    return max(power_of_two(count), 32)


def warps_for(elements: int) -> int:
    """Give each thread few elements, as recursions wait on latency. One warp needs no barrier."""
    return 1 if elements <= 64 else min(elements // 32, 16)


@triton.jit
def log_add(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return log(e**a + e**b) for float64 scores, and b's share. The correction is in float32."""
    high = tl.maximum(a, b)
    gap = (tl.minimum(a, b) - tl.where(high == NEVER, 0.0, high)).to(tl.float32)
    ratio = tl.exp(gap)
    # 1 + ratio would round a small ratio away, and with it a confident utterance's whole loss.
    correction = tl.where(ratio < 1e-3, ratio * (1 - ratio / 2), tl.log(1 + ratio))
    return high + correction.to(tl.float64), tl.where(b > a, 1.0, ratio) / (1 + ratio)


@triton.jit
def from_previous(values: tl.tensor, i: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Return values[i - 1], and `first` at i = 0."""
    return tl.where(i == 0, first, tl.gather(values, tl.maximum(i - 1, 0), 0))


@triton.jit
def from_next(values: tl.tensor, i: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Return values[i + 1], and zero at the last i."""
    return tl.where(i == size - 1, 0.0, tl.gather(values, tl.minimum(i + 1, size - 1), 0))


@triton.jit
def sum_by_class(
    posteriors: tl.tensor,
    row_stride: tl.tensor,
    labels: tl.tensor,
    count: tl.tensor,
    frames: tl.tensor,
    active: tl.tensor,
    classes: tl.tensor,
) -> tl.tensor:
    """Add up a tile's posteriors [frames, labels] into [frames, classes].

    A product with the labels' one-hot rows adds in a fixed order, which a scatter would not.
    """
    total = tl.zeros((frames.shape[0], classes.shape[0]), tl.float32)
    for first in range(0, count, 32):
        positions = first + tl.arange(0, 32)
        label = tl.load(labels + positions, positions < count, -1)
        inside = active[:, None] & (positions < count)[None, :]
        tile = tl.load(posteriors + frames[:, None] * row_stride + positions[None, :], inside, 0.0)
        one_hot = (label[:, None] == classes[None, :]).to(tl.float32)
        total += tl.dot(tile, one_hot, input_precision="ieee")
    return total


@triton.jit
def load_moves(transitions: tl.tensor, i: tl.tensor, j: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """Load the scores of ASG's moves from the classes j to the classes i."""
    inside = (i < classes)[:, None] & (j < classes)[None, :]
    moves = tl.load(transitions + (1 + i[:, None]) * classes + j[None, :], inside, NEVER)
    return tl.where(moves < FLOOR, FLOOR, moves)


@triton.jit
def subtract_peak(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scores = tl.where(scores < FLOOR, FLOOR, scores)
    peak = tl.max(scores, 0)
    return scores - peak, peak.to(tl.float64)
