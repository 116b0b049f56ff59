"""Sum over the paths of a transducer's lattice, whose arcs `rnnt_parts.py` describes."""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.criteria.kernels.rnnt_parts import arc_steps
from asr.support.native.jit import inner, kernel
from asr.support.native.vector import log_add


def rnnt_sweep(arcs: Tensor, num_blanks: int, counts: Tensor, lengths: Tensor) -> Tensor:
    batch, size, steps, num_arcs = arcs.shape
    sums = torch.full((2, batch, size + 1, steps), -torch.inf, dtype=torch.float64)
    _sweep(arcs.contiguous(), np.array(arc_steps(num_arcs, num_blanks)), counts, lengths, sums)
    return sums


@kernel
def _sweep(
    arcs: ndarray, advances: ndarray, counts: ndarray, lengths: ndarray, sums: ndarray
) -> None:
    for job in prange(2 * len(arcs)):
        b = np.int64(job) // 2
        if job % 2:
            _to_the_end(arcs[b], advances, counts[b], lengths[b], sums[1, b])
        else:
            _from_the_start(arcs[b], advances, counts[b], lengths[b], sums[0, b])


@inner
def _from_the_start(
    arcs: ndarray, advances: ndarray, count: int, length: int, sums: ndarray
) -> None:
    sums[0, 0] = 0
    for t in range(length):
        for u in range(count + 1):
            for arc in range(len(advances)):
                frame, step = t + advances[arc, 0], u + advances[arc, 1]
                if frame <= length and step <= count:
                    sums[frame, step] = log_add(sums[frame, step], sums[t, u] + arcs[t, u, arc])[0]


@inner
def _to_the_end(arcs: ndarray, advances: ndarray, count: int, length: int, sums: ndarray) -> None:
    sums[length, count] = 0
    for t in range(length - 1, -1, -1):
        for u in range(count, -1, -1):
            for arc in range(len(advances)):
                frame, step = t + advances[arc, 0], u + advances[arc, 1]
                if frame <= length and step <= count:
                    sums[t, u] = log_add(sums[t, u], sums[frame, step] + arcs[t, u, arc])[0]
