"""Compute ASG's sum over all paths in float32, with four utterances per thread.

The recursion is that of `asg_products.sum_all`. Four utterances share each pass over the
transitions, which for 1,000 classes do not fit the core's cache.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.criteria.kernels.asg_parts import AllPaths
from asr.criteria.kernels.cpu.rows import exponentiate, total
from asr.support.native.jit import inner, kernel
from asr.support.native.vector import TILE_COLUMNS, TILE_ROWS, f32, multiply_tile

# `exp` drops what lies 50 below a frame's peak. The moves into and out of that frame can each
# favour it by the spread, so the error stays below e**(2 * 17 - 50), about 1e-7.
MAX_SPREAD = 17.0


def sum_all(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> AllPaths:
    batch, frames, classes = emissions.shape
    top = transitions[1:].max()
    weight = (transitions[1:] - top).exp_()
    forward_panels, backward_panels = _panels(weight.T), _panels(weight)
    # Utterances of similar length go together. Frames come first, so that the rows of alpha[:-1]
    # and credit[1:] pair up for one matrix product.
    order = lengths.argsort(descending=True, stable=True)
    shape = (frames, batch + -batch % TILE_ROWS, len(forward_panels) * TILE_COLUMNS)
    alpha, credit = emissions.new_zeros(shape), emissions.new_zeros(shape)
    score, occupancy = emissions.new_zeros(batch, dtype=torch.float64), torch.zeros_like(emissions)
    first_frame = emissions[:, 0] + transitions[0]
    inputs = emissions, first_frame, forward_panels, backward_panels, order, lengths[order]
    _sum_all(*inputs, alpha, credit, score, occupancy)
    score += top.double() * (lengths - 1).clamp_min(0)

    def count_moves(weights: Tensor) -> Tensor:
        weighted = credit[1:] * F.pad(weights[order], (0, shape[1] - batch))[:, None]
        pairs = weighted.flatten(0, 1)[:, :classes].T @ alpha[:-1].flatten(0, 1)[:, :classes]
        return pairs.mul_(weight)

    return AllPaths(score, occupancy, count_moves)


def _panels(matrix: Tensor) -> Tensor:
    """Cut [rows, columns] into [panels, rows, 16], the order in which a product reads it."""
    padded = F.pad(matrix, (0, -matrix.shape[1] % TILE_COLUMNS))
    return padded.unflatten(1, (-1, TILE_COLUMNS)).transpose(0, 1).contiguous()


@inner
def _multiply(rows: ndarray, panels: ndarray, out: ndarray) -> None:
    for index in range(len(panels)):
        multiply_tile(rows, panels[index], out, index * TILE_COLUMNS)


@inner
def _emit(x: ndarray, arriving: ndarray, alpha: ndarray) -> float:
    """Set alpha = arriving * exp(x), scaled to sum to one. Return the log of that scale."""
    peak = exponentiate(x, alpha)
    for i in range(len(alpha)):
        alpha[i] *= arriving[i]
    mass = total(alpha)
    scale = f32(1 / mass)
    for i in range(len(alpha)):
        alpha[i] *= scale
    return peak + math.log(mass)


@inner
def _credit(alpha: ndarray, onward: ndarray, occupancy: ndarray, arriving: ndarray) -> None:
    """Write the frame's occupancy, and replace `arriving` with the credit, occupancy / arriving."""
    for i in range(len(occupancy)):
        occupancy[i] = alpha[i] * onward[i]
    # Rounding would otherwise let the total drift from one over thousands of frames.
    scale = f32(1 / total(occupancy))
    for i in range(len(occupancy)):
        occupancy[i] *= scale
        arriving[i] = occupancy[i] / arriving[i]


@kernel
def _sum_all(
    emissions: ndarray,
    first_frame: ndarray,
    forward_panels: ndarray,
    backward_panels: ndarray,
    order: ndarray,
    lengths: ndarray,
    alpha: ndarray,
    credit: ndarray,
    scores: ndarray,
    occupancy: ndarray,
) -> None:
    tiles = alpha.shape[1] // TILE_ROWS
    for task in prange(tiles):
        # Threads get consecutive tasks, so long and short tiles alternate.
        low = TILE_ROWS * (tiles - 1 - task // 2 if task % 2 else task // 2)
        high, last = low + TILE_ROWS, min(low + TILE_ROWS, len(order))
        product = np.ones((TILE_ROWS, alpha.shape[2]), np.float32)
        ones = np.ones(alpha.shape[2], np.float32)

        for t in range(lengths[low]):
            if t:
                _multiply(alpha[t - 1, low:high], forward_panels, product)
            for row in range(low, last):
                if t < lengths[row]:
                    b, arriving = order[row], credit[t, row]
                    for i in range(len(arriving)):
                        arriving[i] = product[row - low, i]
                    x = emissions[b, t] if t else first_frame[b]
                    scores[b] += _emit(x, arriving, alpha[t, row])

        for t in range(lengths[low] - 1, -1, -1):
            for row in range(low, last):
                if t < lengths[row]:
                    onward = ones if t == lengths[row] - 1 else product[row - low]
                    _credit(alpha[t, row], onward, occupancy[order[row], t], credit[t, row])
            if t:
                _multiply(credit[t, low:high], backward_panels, product)
