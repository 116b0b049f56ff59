"""These helpers work on one frame's scores."""

import numpy as np
from numpy import ndarray

from asr.support.native.jit import inner
from asr.support.native.sums import row_sum
from asr.support.native.vector import exp, maximum


@inner
def total(row: ndarray) -> float:
    """Sum the row in float64, which keeps the tiny terms beside a dominant one."""
    return row_sum(row, 0.0)


@inner
def exponentiate(row: ndarray, out: ndarray) -> np.float32:
    """Set out = exp(row - peak), and return the peak, which is the row's maximum."""
    peak = row[0]
    for i in range(len(row)):
        peak = maximum(peak, row[i])
    for i in range(len(row)):
        out[i] = exp(row[i] - peak)
    return peak


@inner
def gather(row: ndarray, labels: ndarray, out: ndarray) -> None:
    for i in range(len(labels)):
        out[i] = row[np.uint64(labels[i])]  # Unsigned: no test for a negative index.


@inner
def scatter_add(amounts: ndarray, labels: ndarray, factor: np.float32, row: ndarray) -> None:
    for i in range(len(labels)):
        if amounts[i] != 0:  # Most states are far from every likely path.
            row[np.uint64(labels[i])] += factor * amounts[i]


@inner
def whole_vectors(count: int) -> int:
    """Round a loop's length up, so that it has no scalar remainder."""
    return (count + 15) // 16 * 16
