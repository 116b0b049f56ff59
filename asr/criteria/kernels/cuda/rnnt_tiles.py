"""The kernels that `rnnt_joiner.py` launches for each chunk of its list of cells.

`first` is the chunk's place in the list, and `total` points to the list's length. A buffer has a
row for each cell of the chunk. `outputs` counts classes and durations, and `padded` rounds that up.

A program computes a square of a product, in steps of half its side. A grid's first axis runs over
the weight, so that the programs which run together find their cells in the cache.
"""

import triton
import triton.language as tl

from asr.criteria.kernels.cuda.common import NEVER

_SIZES = ["first", "frames", "steps", "classes", "outputs", "chunk"]


@triton.jit
def _step_of(cells: tl.tensor, frames: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Return each cell's row of [batch * steps]."""
    return cells // steps // frames * steps + cells % steps


@triton.jit
def _add_product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if left.dtype == tl.float32:  # Three products of TF32 parts round like one in float32.
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:
        return tl.dot(left, right, total)


@triton.jit
def _logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    width: tl.constexpr,
    deep: tl.constexpr,
) -> tl.tensor:
    """The columns from `end` on get minus infinity."""
    k = tl.arange(0, deep)
    hidden += rows[:, None] * width + k[None, :]
    weight += tl.minimum(columns, end - 1)[None, :] * width + k[:, None]
    logits = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, width, deep):
        if width % deep == 0:
            left, right = tl.load(hidden + start), tl.load(weight + start)
        else:
            left = tl.load(hidden + start, (start + k < width)[None, :], 0.0)
            right = tl.load(weight + start, (start + k < width)[:, None], 0.0)
        logits = _add_product(left, right, logits)
    return logits + tl.load(bias + columns, columns < end, NEVER)[None, :]


@triton.jit(do_not_specialize=_SIZES)
def activate(
    states: tl.tensor,
    predictions: tl.tensor,
    indices: tl.tensor,
    total: tl.tensor,
    hidden: tl.tensor,
    first: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    width: tl.tensor,
) -> None:
    """Fill the hidden layer. The rest of the list's last tile gets zeros."""
    count = tl.load(total) - first
    if tl.program_id(0) // 4 * 128 >= count:
        return
    rows, k = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 128 + tl.arange(0, 128)
    cells = tl.load(indices + first + rows, rows < count, 0)
    inside = (rows < count)[:, None] & (k < width)[None, :]
    state = tl.load(states + (cells // steps)[:, None] * width + k[None, :], inside, 0.0)
    at_steps = _step_of(cells, frames, steps)[:, None] * width + k[None, :]
    summed = state.to(tl.float32) + tl.load(predictions + at_steps, inside, 0.0).to(tl.float32)
    result = tl.where(summed < 0, 0.0, summed).to(hidden.dtype.element_ty)
    tl.store(hidden + rows[:, None] * width + k[None, :], result, (k < width)[None, :])


@triton.jit(do_not_specialize=_SIZES)
def score(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    indices: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    normalisers: tl.tensor,
    first: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    classes: tl.tensor,
    outputs: tl.tensor,
    width: tl.constexpr,
    last: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Reduce each cell's logits to its scores, as the tiles of them come.

    The blank and the durations have a tile of their own, of `last` columns.
    """
    count = tl.load(total) - first
    if tl.program_id(0) * tile >= count:
        return
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    live = rows < count
    cells = tl.load(indices + first + rows, live, 0)
    label = tl.load(labels + _step_of(cells, frames, steps)).to(tl.int32)
    peak, mass = tl.full((tile,), -1e30, tl.float32), tl.zeros((tile,), tl.float32)
    of_label = tl.zeros((tile,), tl.float32)
    for start in range(0, classes - 1, tile):
        columns = start + tl.arange(0, tile)
        logits = _logits(hidden, weight, bias, rows, columns, classes - 1, width, tile // 2)
        of_label += tl.sum(tl.where(columns[None, :] == label[:, None], logits, 0.0), 1)
        higher = tl.maximum(peak, tl.max(logits, 1))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        peak = higher

    places = tl.arange(0, last)
    logits = _logits(hidden, weight, bias, rows, classes - 1 + places, outputs, width, tile // 2)
    of_blank = tl.sum(tl.where((places == 0)[None, :], logits, 0.0), 1)
    higher = tl.maximum(peak, of_blank)
    mass, peak = mass * tl.exp(peak - higher) + tl.exp(of_blank - higher), higher
    scores += cells * (2 + outputs - classes)
    is_duration = live[:, None] & ((places > 0) & (places <= outputs - classes))[None, :]
    tl.store(scores[:, None] + 1 + places[None, :], logits, is_duration)
    tl.store(scores, of_blank - peak - tl.log(mass), live)
    tl.store(scores + 1, of_label - peak - tl.log(mass), live)
    tl.store(normalisers + cells, peak + tl.log(mass), live)


@triton.jit(do_not_specialize=_SIZES)
def logits_gradient(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    indices: tl.tensor,
    total: tl.tensor,
    normalisers: tl.tensor,
    of_scores: tl.tensor,
    of_logits: tl.tensor,
    of_bias: tl.tensor,
    first: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    classes: tl.tensor,
    outputs: tl.tensor,
    padded: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute it, and add its sum over the cells to this tile's row of `of_bias`."""
    count = tl.load(total) - first
    if tl.program_id(1) * tile >= count:
        return
    rows, start = tl.program_id(1) * tile + tl.arange(0, tile), tl.program_id(0) * tile
    columns, live = start + tl.arange(0, tile), rows < count
    cells = tl.load(indices + first + rows, live, 0)
    label = tl.load(labels + _step_of(cells, frames, steps)).to(tl.int32)
    of_scores += cells * (2 + outputs - classes)
    of_blank, of_label = tl.load(of_scores, live, 0.0), tl.load(of_scores + 1, live, 0.0)
    normaliser = tl.load(normalisers + cells, live, -NEVER)
    logits = _logits(hidden, weight, bias, rows, columns, classes, width, tile // 2)
    result = -(of_blank + of_label)[:, None] * tl.exp(logits - normaliser[:, None])
    result += tl.where(columns[None, :] == label[:, None], of_label[:, None], 0.0)
    if start + tile >= classes:
        for column in range(classes - 1, outputs):
            place = tl.where(column < classes, 0, 2 + column - classes)
            own = tl.load(of_scores + place, live, 0.0)
            result += tl.where((columns == column)[None, :], own[:, None], 0.0)
    offsets = rows[:, None] * padded + columns[None, :]
    tl.store(of_logits + offsets, result.to(of_logits.dtype.element_ty))
    of_bias += tl.program_id(1) * padded + columns
    tl.store(of_bias, tl.load(of_bias) + tl.sum(result, 0))


@triton.jit(do_not_specialize=_SIZES)
def hidden_gradient(
    of_logits: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    total: tl.tensor,
    of_hidden: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    padded: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute the gradient of the hidden layer before its ReLU."""
    if first + tl.program_id(1) * tile >= tl.load(total):
        return
    rows = tl.program_id(1) * tile + tl.arange(0, tile)
    k = tl.program_id(0) * tile + tl.arange(0, tile)
    result = tl.zeros((tile, tile), tl.float32)
    for start in range(0, outputs, tile // 2):
        columns = start + tl.arange(0, tile // 2)
        left = tl.load(of_logits + rows[:, None] * padded + columns[None, :])
        inside = (columns < outputs)[:, None] & (k < width)[None, :]
        right = tl.load(weight + columns[:, None] * width + k[None, :], inside, 0.0)
        result = _add_product(left, right, result)
    offsets, in_width = rows[:, None] * width + k[None, :], (k < width)[None, :]
    result = tl.where(tl.load(hidden + offsets, in_width, 0.0) > 0, result, 0.0)
    tl.store(of_hidden + offsets, result.to(of_hidden.dtype.element_ty), in_width)


@triton.jit(do_not_specialize=_SIZES)
def weight_gradient(
    of_logits: tl.tensor,
    hidden: tl.tensor,
    total: tl.tensor,
    of_weight: tl.tensor,
    first: tl.tensor,
    chunk: tl.tensor,
    outputs: tl.tensor,
    padded: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Add a share of the chunk's cells to that share's own sums, [shares, outputs, width]."""
    count, share = tl.minimum(tl.load(total) - first, chunk).to(tl.int32), tl.program_id(2)
    if share * (tile // 2) >= count:
        return
    columns = tl.program_id(0) * tile + tl.arange(0, tile)
    k = tl.program_id(1) * tile + tl.arange(0, tile)
    result = tl.zeros((tile, tile), tl.float32)
    for start in range(share * (tile // 2), count, tl.num_programs(2) * (tile // 2)):
        rows = start + tl.arange(0, tile // 2)
        left = tl.load(of_logits + rows[None, :] * padded + columns[:, None])
        right = tl.load(hidden + rows[:, None] * width + k[None, :], (k < width)[None, :], 0.0)
        result = _add_product(left, right, result)
    pointers = of_weight + (share * outputs + columns)[:, None] * width + k[None, :]
    inside = (columns < outputs)[:, None] & (k < width)[None, :]
    tl.store(pointers, tl.load(pointers, inside, 0.0) + result, inside)


@triton.jit(do_not_specialize=[*_SIZES, "size", "stride", "cell_stride"])
def add_cells(
    of_hidden: tl.tensor,
    ranks: tl.tensor,
    ends: tl.tensor,
    first: tl.tensor,
    chunk: tl.tensor,
    sums: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    cell_stride: tl.tensor,
    width: tl.tensor,
) -> None:
    """Add to one frame's or one step's gradient the rows of those of its `size` cells in the chunk.

    `ranks` counts each listed cell's place from 1, and `ends` has each utterance's last place.
    """
    b, line = tl.program_id(1).to(tl.int64), tl.program_id(0)
    if (tl.load(ends + b) <= first) | (tl.load(ends + b - 1, b > 0, 0) >= first + chunk):
        return
    ranks += b * tl.num_programs(0) * size + line * stride
    sums += (b * tl.num_programs(0) + line) * width
    for start in range(0, width, 128):
        k = start + tl.arange(0, 128)
        summed = tl.zeros((32, 128), tl.float32)
        for done in range(0, size, 32):
            along = done + tl.arange(0, 32)
            rows = tl.load(ranks + along * cell_stride, along < size, 0) - 1 - first
            inside = ((rows >= 0) & (rows < chunk))[:, None] & (k < width)[None, :]
            summed += tl.load(of_hidden + rows[:, None] * width + k[None, :], inside, 0.0)
        tl.store(sums + k, tl.load(sums + k, k < width, 0.0) + tl.sum(summed, 0), k < width)
