"""Compute CTC's loss and gradient, with one utterance per thread.

blank[i] scores the paths that are in the blank before label i, and label[i] those in label i - 1
(label[0] is impossible). With (+) for log_add, each frame does:

    ready[i]     = blank[i] (+) label[i]
    blank[i]     = x[blank] + ready[i]
    label[i + 1] = x[label i] + (label[i + 1] (+) (blank[i] if label i repeats else ready[i]))

The forward pass keeps each sum's shares. The backward pass splits the posterior along them, so it
needs no logarithm, and nothing in it can underflow that matters.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.criteria.kernels.cpu.rows import exponentiate, gather, scatter_add, total, whole_vectors
from asr.support.native.jit import inner, kernel
from asr.support.native.vector import f32, flush, log_add


class CTCLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        counts: Tensor,
        lengths: Tensor,
        blank: int,
        differentiate: bool,
    ) -> Tensor:
        losses, gradient = logits.new_empty(len(logits)), torch.empty_like(logits)
        _ctc(logits, labels, counts, lengths, blank, differentiate, losses, gradient)
        ctx.save_for_backward(losses, gradient)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        losses, gradient = ctx.saved_tensors
        weights = weights.masked_fill(losses == torch.inf, 0)
        return gradient * weights[:, None, None], None, None, None, None, None


@inner
def _merge(first: ndarray, second: ndarray, out: ndarray, shares: ndarray) -> None:
    for i in range(len(shares)):
        out[i], shares[i] = log_add(first[i], second[i])


@inner
def _advance(
    blank: ndarray,
    label: ndarray,
    ready: ndarray,
    repeats: ndarray,
    x_blank: np.float32,
    x_label: ndarray,
    shares: ndarray,
) -> None:
    for i in range(len(shares)):
        from_blank, from_either = blank[i], ready[i]
        score, shares[i] = log_add(label[i], from_blank if repeats[i] else from_either)
        label[i] = score + x_label[i]
        blank[i] = from_either + x_blank


@inner
def _merge_backward(ready: ndarray, shares: ndarray, blank: ndarray, label: ndarray) -> None:
    for i in range(len(shares)):
        moved = ready[i] * shares[i]
        label[i] = flush(label[i] + moved)
        blank[i] = flush(blank[i] + (ready[i] - moved))


@inner
def _advance_backward(
    blank: ndarray, label: ndarray, ready: ndarray, repeats: ndarray, shares: ndarray
) -> None:
    for i in range(len(shares)):
        moved = label[i] * shares[i]
        label[i] -= moved
        ready[i] = blank[i] + (f32(0) if repeats[i] else moved)
        blank[i] = moved if repeats[i] else f32(0)


@inner
def _softmax(logits: ndarray, out: ndarray) -> float:
    """Write each frame's softmax, and return the sum of the logs of their normalisers."""
    log_normaliser = 0.0
    for t in range(len(logits)):
        row = out[t]
        peak = exponentiate(logits[t], row)
        mass = total(row)
        log_normaliser += peak + math.log(mass)
        scale = f32(1 / mass)
        for i in range(len(row)):
            row[i] *= scale
    return log_normaliser


@inner
def _forward(
    logits: ndarray,
    target: ndarray,
    blank_class: int,
    repeats: ndarray,
    states: ndarray,
    x_label: ndarray,
    shares: ndarray,
) -> float:
    blank, label, ready = states[0], states[1], states[2]
    blank[0] = 0
    for t in range(len(logits)):
        _merge(blank, label, ready, shares[t, 0])
        gather(logits[t], target, x_label)
        _advance(blank, label[1:], ready, repeats, logits[t, blank_class], x_label, shares[t, 1])
    _merge(blank, label, ready, shares[len(logits), 0])
    return ready[len(target)]


@inner
def _backward(
    gradient: ndarray,
    target: ndarray,
    blank_class: int,
    repeats: ndarray,
    posteriors: ndarray,
    shares: ndarray,
) -> None:
    blank, label, ready = posteriors[0], posteriors[1], posteriors[2]
    ready[len(target)] = 1
    for t in range(len(gradient) - 1, -1, -1):
        _merge_backward(ready, shares[t + 1, 0], blank, label)
        gradient[t, blank_class] -= total(blank[:-1])
        scatter_add(label[1:], target, f32(-1), gradient[t])
        _advance_backward(blank, label[1:], ready, repeats, shares[t, 1])


@kernel
def _ctc(
    logits: ndarray,
    labels: ndarray,
    counts: ndarray,
    lengths: ndarray,
    blank: int,
    differentiate: bool,
    losses: ndarray,
    gradient: ndarray,
) -> None:
    for b in prange(len(logits)):
        frames, target = lengths[b], labels[b, : counts[b]]
        width = whole_vectors(len(target) + 1)
        repeats = np.zeros(width, np.int32)
        for i in range(1, len(target)):
            repeats[i] = target[i] == target[i - 1]
        states = np.full((3, width + 1), -np.inf)
        shares = np.empty((frames + 1, 2, width), np.float32)
        x_label = np.zeros(width, np.float32)

        score = _forward(logits[b, :frames], target, blank, repeats, states, x_label, shares)
        losses[b] = _softmax(logits[b, :frames], gradient[b]) - score
        gradient[b, frames:] = 0
        if differentiate and score > -np.inf:
            posteriors = np.zeros((3, width + 1), np.float32)
            _backward(gradient[b, :frames], target, blank, repeats, posteriors, shares)
