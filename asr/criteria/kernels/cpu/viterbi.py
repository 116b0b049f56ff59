"""Find ASG's best path, and collapse paths into labels.

best[t, i] = x[t, i] + max over j of (best[t - 1, j] + move[i, j])

Only the scores are kept. Walking back finds the best j again for the one i on the path, so the
inner loop is a plain vector maximum.
"""

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from asr.support.native.jit import inner, kernel


def asg_viterbi(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    paths = lengths.new_zeros(emissions.shape[:2])
    transitions = transitions.to(torch.float32, copy=True)
    leaving = transitions[1:].T.contiguous()
    start, gain = transitions[0].contiguous(), leaving.amax(1)
    _viterbi(emissions.float().contiguous(), start, leaving, gain, lengths, paths)
    return paths


def collapse(paths: Tensor, lengths: Tensor, dropped: int) -> tuple[Tensor, Tensor]:
    labels, counts = torch.zeros_like(paths), torch.zeros_like(lengths)
    _collapse(paths, lengths, dropped, labels, counts)
    return labels, counts


@inner
def _arrive(before: ndarray, leaving: ndarray, gain: ndarray, after: ndarray) -> None:
    leader = np.argmax(before)
    floor = np.inf
    for i in range(len(after)):
        after[i] = before[leader] + leaving[leader, i]
        floor = min(floor, after[i])
    for j in range(len(before)):
        # Most classes trail the leader by more than their best move can make up.
        if before[j] + gain[j] > floor:
            score, moves = before[j], leaving[j]
            for i in range(len(after)):
                candidate = score + moves[i]
                after[i] = candidate if candidate > after[i] else after[i]


@kernel
def _viterbi(
    emissions: ndarray,
    start: ndarray,
    leaving: ndarray,
    gain: ndarray,
    lengths: ndarray,
    paths: ndarray,
) -> None:
    classes = len(start)
    for b in prange(len(emissions)):
        best = np.empty((lengths[b], classes))
        for t in range(lengths[b]):
            if t:
                _arrive(best[t - 1], leaving, gain, best[t])
            for i in range(classes):
                best[t, i] = (best[t, i] if t else start[i]) + emissions[b, t, i]
        for t in range(lengths[b] - 1, -1, -1):
            if t < lengths[b] - 1:
                for j in range(classes):
                    best[t, j] += leaving[j, paths[b, t + 1]]
            paths[b, t] = np.argmax(best[t])


@kernel
def _collapse(
    paths: ndarray, lengths: ndarray, dropped: int, labels: ndarray, counts: ndarray
) -> None:
    for b in prange(len(paths)):
        count = 0
        for t in range(lengths[b]):
            if paths[b, t] != dropped and (t == 0 or paths[b, t] != paths[b, t - 1]):
                labels[b, count] = paths[b, t]
                count += 1
        counts[b] = count
