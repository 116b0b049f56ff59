"""Run a transducer's joiner over a list of cells, a chunk of that list at a time.

Only the device knows how long the list is. So the host launches the chunks of the longest list
that the shapes allow, and a program past the list's end returns at once.
"""

from typing import Any

import torch
from torch import Tensor

from asr.criteria.kernels.cuda import rnnt_tiles as kernels
from asr.criteria.kernels.rnnt_parts import Joiner, cells_that_matter
from asr.support.native.gpu import power_of_two, tiles
from asr.support.native.operators import operator

_CHUNK_BYTES = 2**28  # The size of each buffer for a chunk's rows.
_PROGRAMS = 256  # The sum over a chunk's cells is split until it has about this many programs.


def joiner(inputs: Joiner, labels: Tensor, exists: Tensor, classes: int) -> Tensor:
    return joiner_scores(*inputs[:3], inputs.bias.float(), labels, exists, classes)[0]


class _Cells:
    """The chosen cells in order, and the joiner's hidden layer for one chunk of them."""

    def __init__(self, inputs: Joiner, chosen: Tensor, row_size: int) -> None:
        self._inputs, frames = inputs, inputs.frames
        self.tile = 64 if frames.dtype == torch.float32 else 128
        self.ranks = chosen.flatten().cumsum(0)  # The chosen cells up to each cell.
        self.total = self.ranks[-1:].clone()
        numbers = torch.arange(1, len(self.ranks) + 1, device=frames.device)
        self.indices = torch.searchsorted(self.ranks, numbers)
        rows = min(_CHUNK_BYTES // (row_size * frames.itemsize), len(self.ranks))
        self.num_tiles = tiles(rows, self.tile)
        self.hidden = frames.new_empty(self.num_tiles * self.tile, frames.shape[2])
        self.firsts = range(0, len(self.ranks), len(self.hidden))

    def fill_hidden(self, first: int) -> None:
        frames, predictions, *_ = self._inputs
        sizes = frames.shape[1], predictions.shape[1], frames.shape[2]
        kernels.activate[len(self.hidden) // 32, tiles(frames.shape[2], 128)](
            frames, predictions, self.indices, self.total, self.hidden, first, *sizes
        )


def _forward(*arguments: Any) -> None:
    *tensors, labels, exists, classes, scores, normalisers = arguments
    inputs = Joiner(*tensors)
    cells = _Cells(inputs, exists, inputs.frames.shape[2])
    given = cells.hidden, inputs.weight, inputs.bias, labels, cells.indices, cells.total
    last = power_of_two(max(len(inputs.weight) - classes + 1, 16))
    sizes = *exists.shape[1:], classes, *inputs.weight.shape, last, cells.tile
    scores.zero_()
    for first in cells.firsts:
        cells.fill_hidden(first)
        kernels.score[cells.num_tiles,](*given, scores, normalisers, first, *sizes)


@operator(_forward)
def joiner_scores(
    frames: Tensor,
    predictions: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    exists: Tensor,
    classes: int,
) -> tuple[Tensor, Tensor]:
    """Return the cells' scores, and the log-sum-exp of each cell's logits of classes."""
    return bias.new_empty(*exists.shape, 2 + len(weight) - classes), bias.new_empty(exists.shape)


def _backward(*arguments: Any) -> None:
    inputs, sums = Joiner(*arguments[:4]), Joiner(*arguments[-4:])
    labels, chosen, normalisers, gradient, classes = arguments[4:-4]
    (batch, frames, steps), (outputs, width) = chosen.shape, inputs.weight.shape
    padded = tiles(outputs, 128) * 128
    cells = _Cells(inputs, chosen, max(padded, width))
    tile, hidden, total = cells.tile, cells.hidden, cells.total
    of_logits, of_hidden = hidden.new_empty(len(hidden), padded), torch.empty_like(hidden)
    grid = padded // tile, tiles(width, tile)
    shares = min(max(_PROGRAMS // (grid[0] * grid[1]), 1), cells.num_tiles)
    of_weight = sums.weight.new_zeros(shares, outputs, width)
    of_bias = sums.bias.new_zeros(cells.num_tiles, padded)
    given = hidden, inputs.weight, inputs.bias, labels, cells.indices, total, normalisers, gradient
    sizes = outputs, padded, width, tile
    ends = cells.ranks[frames * steps - 1 :: frames * steps].contiguous()
    ranks = cells.ranks * chosen.flatten()
    torch._foreach_zero_([sums.frames, sums.predictions])
    for first in cells.firsts:
        cells.fill_hidden(first)
        kernels.logits_gradient[grid[0], cells.num_tiles](
            *given, of_logits, of_bias, first, frames, steps, classes, *sizes
        )
        kernels.hidden_gradient[grid[1], cells.num_tiles](
            of_logits, inputs.weight, hidden, total, of_hidden, first, *sizes
        )
        kernels.weight_gradient[(*grid, shares)](
            of_logits, hidden, total, of_weight, first, len(hidden), *sizes
        )
        chunk = of_hidden, ranks, ends, first, len(hidden)
        kernels.add_cells[frames, batch](*chunk, sums.frames, steps, steps, 1, width)
        kernels.add_cells[steps, batch](*chunk, sums.predictions, frames, 1, steps, width)
    torch.sum(of_weight, 0, out=sums.weight)
    torch.sum(of_bias[:, :outputs], 0, out=sums.bias)


@operator(_backward)
def joiner_gradients(
    frames: Tensor,
    predictions: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    chosen: Tensor,
    normalisers: Tensor,
    gradient: Tensor,
    classes: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the first four inputs, in float32, from the chosen cells alone."""
    first, second, third = (bias.new_empty(x.shape) for x in (frames, predictions, weight))
    return first, second, third, torch.empty_like(bias)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-1], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.classes = inputs[-1]


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, labels, exists, scores, normalisers = ctx.saved_tensors
    chosen = cells_that_matter(scores, gradient, exists)
    sums = joiner_gradients(*inputs, labels, chosen, normalisers, gradient, ctx.classes)
    return *(total.to(tensor.dtype) for total, tensor in zip(sums, inputs)), None, None, None


joiner_scores.register_autograd(_differentiate, _keep)
