"""Index tensors so that their gradients are added up in the same order on every run."""

import torch
from torch import Tensor


def pick(values: Tensor, indices: Tensor) -> Tensor:
    """Return values[indices], for 1-D tensors."""
    return values.index_select(0, indices) if values.is_cpu else values[indices]


def add_at(total: Tensor, indices: Tensor, amounts: Tensor) -> Tensor:
    """Do total[indices] += amounts along the first axis, by each device's deterministic call."""
    if total.is_cpu:
        return total.index_add_(0, indices, amounts)
    return torch.index_put_(total, (indices,), amounts, accumulate=True)
