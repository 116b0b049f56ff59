"""Indexing whose gradient is added up in the same order on every run."""

import torch
from torch import Tensor


def pick(values: Tensor, places: Tensor) -> Tensor:
    """values[places], for 1-D tensors."""
    return values.index_select(0, places) if values.is_cpu else values[places]


def add_at(total: Tensor, places: Tensor, amounts: Tensor) -> Tensor:
    """total[places] += amounts, along the first axis. Each way is ordered on its own device."""
    if total.is_cpu:
        return total.index_add_(0, places, amounts)
    return torch.index_put_(total, (places,), amounts, accumulate=True)
