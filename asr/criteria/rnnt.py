"""The losses of RNN-T (Graves, 2012) and of the token-and-duration transducer (Xu et al., 2023).

A cell is a frame together with a number of labels written. Its logits are those of the joiner,
`linear(relu(frame + prediction), weight, bias)`, which runs inside the loss so that the logits of
all cells never exist at once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from asr.criteria.base import PackedTargets, checked_lengths, padded_targets
from asr.criteria.kernels import backend_for, rnnt_parts
from asr.support.native import gpu


def rnnt_loss(
    frames: Tensor,
    predictions: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Sequence[Tensor],
    lengths: Tensor | None = None,
) -> Tensor:
    """Return the negative log-probability of each target, [batch].

    `frames` is [batch, frames, width]. `predictions` is [batch, longest target + 1, width], and
    has the predictor's output after each number of labels. `weight` is [classes, width], with the
    blank last. Under autocast the joiner's products are in half precision.
    """
    return _loss(frames, predictions, weight, bias, targets, lengths, 0, 0.0)


def tdt_loss(
    frames: Tensor,
    predictions: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Sequence[Tensor],
    lengths: Tensor | None = None,
    longest_duration: int = 4,
    sigma: float = 0.0,
) -> Tensor:
    """Return TDT's loss for the arguments of `rnnt_loss`.

    After the blank's row, `weight` has one for each duration from 0 to `longest_duration`. `sigma`
    is a cost on each step of a path, which favours long durations.
    """
    if longest_duration < 1:
        raise ValueError(f"longest_duration is {longest_duration}; it must be 1 or more.")
    return _loss(frames, predictions, weight, bias, targets, lengths, longest_duration + 1, sigma)


def _loss(
    frames: Tensor,
    predictions: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Sequence[Tensor],
    lengths: Tensor | None,
    num_durations: int,
    sigma: float,
) -> Tensor:
    lengths = checked_lengths(frames, lengths)
    (batch, _, width), classes = frames.shape, len(weight) - num_durations
    if weight.shape[1:] != (width,) or bias.shape != weight.shape[:1] or classes < 2:
        raise ValueError(
            f"The joiner needs a weight [classes + {num_durations}, {width}] with at least two "
            f"classes, and its bias, not {list(weight.shape)} and {list(bias.shape)}."
        )
    labels, counts = padded_targets(frames.new_empty(batch, 0, classes), targets, classes - 1)
    sizes = targets.sizes if isinstance(targets, PackedTargets) else map(len, targets)
    needed = max(sizes, default=0) + 1
    if predictions.dim() != 3 or predictions.shape[::2] != (batch, width):
        raise ValueError(f"predictions must be [{batch}, labels + 1, {width}].")
    if predictions.shape[1] < needed:
        raise ValueError(f"predictions has {predictions.shape[1]} steps, and needs {needed}.")
    labels = torch.nn.functional.pad(labels, (0, predictions.shape[1] - labels.shape[1]))

    dtype = gpu.product_dtype(frames)
    with torch.autocast("cpu" if frames.is_meta else frames.device.type, enabled=False):
        frames, predictions, weight = (x.to(dtype) for x in (frames, predictions, weight))
        joiner = rnnt_parts.Joiner(frames, predictions, weight, bias)
        backend = backend_for("rnnt", frames, labels.shape[1])
        return rnnt_parts.loss(backend, joiner, labels, counts, lengths, num_durations, sigma)
