"""Consistency regularisation between two views of an utterance (CR-CTC, Yao et al., 2025)."""

import torch
from torch import Tensor

from asr.criteria.inputs import to_device


def consistency_loss(first: Tensor, second: Tensor, lengths: Tensor) -> Tensor:
    """[batch]: the mean of the two Kullback-Leibler divergences, summed over the frames.

    Each view's emissions [batch, frames, classes] learn from the other's as from a fixed teacher.
    """
    frames = torch.arange(first.shape[1], device=first.device)
    padding = frames >= to_device(lengths, first.device)[:, None]
    views = torch.stack([first, second]).float().masked_fill(padding[..., None], 0).log_softmax(-1)
    teachers = views.detach().flip(0)
    return (teachers.exp() * (teachers - views)).sum((0, 2, 3)) / 2
