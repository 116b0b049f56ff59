"""The state that a streaming model's layers keep from one chunk for the next."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shapes = Sequence[tuple[int, ...]]


class StreamState:
    """Holds tensors of [batch, frames, ...], in the order in which a step asks for them.

    Between steps they are one row of floats a stream, which is all zeros at its start.
    """

    def __init__(self, state: Tensor, shapes: Shapes) -> None:
        parts = state.split([math.prod(shape) for shape in shapes], 1)
        self._kept = [part.unflatten(1, shape) for part, shape in zip(parts, shapes)]
        self._next: list[Tensor] = []

    @staticmethod
    def size(shapes: Shapes) -> int:
        return sum(map(math.prod, shapes))

    def recall(self) -> Tensor:
        return self._kept[len(self._next)]

    def keep(self, tensor: Tensor) -> None:
        """Replace the tensor that `recall` returns for the next step, and move on by one."""
        self._next.append(tensor)

    def prepend_kept(self, frames: Tensor) -> Tensor:
        """Prepend the kept frames to these, and keep as many from the end for the next step."""
        joined = torch.cat([self.recall(), frames], 1)
        self.keep(joined[:, frames.shape[1] :])
        return joined

    def state(self) -> Tensor:
        return torch.cat([tensor.flatten(1) for tensor in self._next], 1)
