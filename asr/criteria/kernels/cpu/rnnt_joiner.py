"""Run a transducer's joiner over tiles of cells, and run it again for those with a gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.criteria.kernels.rnnt_parts import Joiner, cells_that_matter

_TILE_LOGITS, _FEWEST_CELLS = 2**20, 512
_ROUNDING = 128  # In half precision, each shape of a product costs generated code.


def joiner(inputs: Joiner, labels: Tensor, exists: Tensor, classes: int) -> Tensor:
    return _Scores.apply(*inputs, labels, exists, classes)


class _Tile(NamedTuple):
    cells: Tensor  # Indices into [batch * frames * steps].
    frames: Tensor  # Each cell's row of [batch * frames, width].
    steps: Tensor  # Each cell's row of [batch * steps, width].
    hidden: Tensor  # [cells, width], with filler rows that round its shape.
    logits: Tensor  # [cells, outputs] in float32.
    picks: Tensor  # [cells, 2]: the blank and the next label.


def _tiles(inputs: Joiner, labels: Tensor, chosen: Tensor, classes: int) -> Iterator[_Tile]:
    (_, size, steps), (frames, predictions, weight, bias) = chosen.shape, inputs
    frames, predictions = frames.flatten(0, 1), predictions.flatten(0, 1)
    picks = torch.stack([torch.full_like(labels, classes - 1), labels], 2).flatten(0, 1)
    tile = max(_TILE_LOGITS // len(weight) // _ROUNDING * _ROUNDING, _FEWEST_CELLS)
    for cells in chosen.flatten().nonzero()[:, 0].split(tile):
        at_frames, at_steps = cells // steps, cells // (size * steps) * steps + cells % steps
        hidden = frames.index_select(0, at_frames).add_(predictions.index_select(0, at_steps))
        hidden = _rounded(hidden.relu_())
        logits = (hidden @ weight.T)[: len(cells)].float().add_(bias)
        yield _Tile(cells, at_frames, at_steps, hidden, logits, picks[at_steps])


def _rounded(rows: Tensor) -> Tensor:
    fillers = 0 if rows.dtype == torch.float32 else -len(rows) % _ROUNDING
    return F.pad(rows, (0, 0, 0, fillers)) if fillers else rows


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, labels, exists, classes = arguments
        inputs = Joiner(*tensors)
        scores = torch.zeros(*exists.shape, 2 + len(inputs.weight) - classes)
        for tile in _tiles(inputs, labels, exists, classes):
            picked = tile.logits[:, :classes].log_softmax(1).gather(1, tile.picks)
            scores.flatten(0, 2)[tile.cells] = torch.cat([picked, tile.logits[:, classes:]], 1)
        ctx.save_for_backward(*inputs, labels, exists, scores)
        ctx.classes = classes
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, labels, exists, scores = ctx.saved_tensors
        inputs, classes, by_cell = Joiner(*tensors), ctx.classes, gradient.flatten(0, 2)
        sums = Joiner(*(torch.zeros(tensor.shape) for tensor in inputs))
        for tile in _tiles(inputs, labels, cells_that_matter(scores, gradient, exists), classes):
            given, of_logits = by_cell[tile.cells], tile.logits
            # A subnormal probability would slow the products many times over.
            probabilities = F.threshold(of_logits[:, :classes].softmax(1), 1e-15, 0, inplace=True)
            torch.mul(probabilities, -given[:, :2].sum(1, True), out=of_logits[:, :classes])
            of_logits[:, classes:] = given[:, 2:]
            sums.bias.add_(of_logits.scatter_add_(1, tile.picks, given[:, :2]).sum(0))
            of_logits = _rounded(of_logits.to(tile.hidden.dtype))
            if ctx.needs_input_grad[2]:
                sums.weight.add_(of_logits.T @ tile.hidden)
            of_hidden = (of_logits @ inputs.weight).mul_(tile.hidden.sign())
            of_hidden = of_hidden[: len(given)].float()
            sums.frames.flatten(0, 1).index_add_(0, tile.frames, of_hidden)
            sums.predictions.flatten(0, 1).index_add_(0, tile.steps, of_hidden)
        return *(total.to(tensor.dtype) for total, tensor in zip(sums, inputs)), None, None, None
