"""Compute ASG's sum over the paths that spell the target, with one utterance per thread.

State s + 1 is label s, and state 0 the time before the first frame. With (+) for log_add:

    alpha[t, s + 1] = x[t, label s] + (alpha[t - 1, s + 1] + stay[s] (+) alpha[t - 1, s] + enter[s])

As in CTC, the forward pass keeps each sum's shares and the backward pass splits along them.
"""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.criteria.kernels.asg_parts import TargetPaths
from asr.criteria.kernels.cpu.rows import gather, scatter_add, whole_vectors
from asr.support.native.jit import inner, kernel
from asr.support.native.vector import f32, flush, log_add


def sum_target(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> TargetPaths:
    paths = TargetPaths(
        score=emissions.new_empty(len(emissions), dtype=torch.float64),
        occupancy=torch.zeros_like(emissions),
        stays=emissions.new_zeros(labels.shape),
    )
    _sum_target(emissions, transitions, labels, counts, lengths, *paths)
    return paths


@inner
def _advance(before: ndarray, terms: ndarray, after: ndarray, shares: ndarray) -> None:
    stay, enter, x = terms[0], terms[1], terms[2]
    for s in range(len(shares)):
        score, shares[s] = log_add(before[s + 1] + stay[s], before[s] + enter[s])
        after[s + 1] = score + x[s]
    after[0] = -np.inf


@inner
def _split_posterior(posterior: ndarray, shares: ndarray, entered: ndarray, stays: ndarray) -> None:
    for s in range(len(shares)):
        entered[s] = posterior[s] * shares[s]
    for s in range(len(shares)):
        stayed = posterior[s] - entered[s]
        stays[s] += stayed
        posterior[s] = flush(stayed + entered[s + 1])


@inner
def _forward(x: ndarray, target: ndarray, terms: ndarray, alpha: ndarray, shares: ndarray) -> float:
    alpha[0, 0] = 0
    for t in range(len(x)):
        gather(x[t], target, terms[2])
        _advance(alpha[t % 2], terms, alpha[1 - t % 2], shares[t])
    return alpha[len(x) % 2, len(target)]


@inner
def _backward(
    target: ndarray, shares: ndarray, scratch: ndarray, stays: ndarray, occupancy: ndarray
) -> None:
    posterior, entered = scratch[0], scratch[1]
    posterior[len(target) - 1] = 1
    for t in range(len(shares) - 1, -1, -1):
        scatter_add(posterior, target, f32(1), occupancy[t])
        _split_posterior(posterior, shares[t], entered, stays)


@kernel
def _sum_target(
    emissions: ndarray,
    transitions: ndarray,
    labels: ndarray,
    counts: ndarray,
    lengths: ndarray,
    scores: ndarray,
    occupancy: ndarray,
    stays: ndarray,
) -> None:
    for b in prange(len(emissions)):
        frames, target = lengths[b], labels[b, : counts[b]]
        width = whole_vectors(len(target))
        terms = np.zeros((3, width), np.float32)  # stay, enter and the frame's emissions
        for s in range(len(target)):
            row = 1 + target[s]
            terms[0, s] = transitions[row, target[s]]
            terms[1, s] = transitions[row, target[s - 1]] if s else transitions[0, target[0]]
        alpha = np.full((2, width + 1), -np.inf)
        shares = np.empty((frames, width), np.float32)

        scores[b] = _forward(emissions[b, :frames], target, terms, alpha, shares)
        if frames and scores[b] > -np.inf:
            expected = np.zeros(width)
            _backward(target, shares, np.zeros((2, width + 1), np.float32), expected, occupancy[b])
            for s in range(len(target)):
                stays[b, s] = expected[s]
