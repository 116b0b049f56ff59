"""What Parakeet's and Granite's blocks share: fixed batch norm, and a pass that skips padding.

A CPU multiplies fastest with hundreds of rows, and in inference few utterances have one length. So
there the frames of a batch go through each block's linear layers end to end, without padding.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Maps one utterance's queries, keys and values, each [heads, frames, head size], to its result.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_MOST_ROWS = 1024


class FixedBatchNorm(nn.Module):
    """Batch norm with its published statistics, so that no utterance depends on its batch.

    They are frozen parameters, since DDP would send buffers to all ranks in every step.
    """

    def __init__(self, norm: nn.BatchNorm1d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        self.running_mean = nn.Parameter(norm.running_mean, requires_grad=False)
        self.running_var = nn.Parameter(norm.running_var, requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(hidden, *statistics, self.weight, self.bias, eps=self.eps)


def skips_padding(module: nn.Module, hidden: Tensor) -> bool:
    """Return True in inference on a CPU in float32, where a new shape costs nothing."""
    is_traced = torch.compiler.is_compiling() or type(hidden) is not Tensor
    is_plain = hidden.is_cpu and not (is_traced or torch.is_autocast_enabled("cpu"))
    return is_plain and not (module.training or torch.is_grad_enabled())


def run_unpadded(block: Any, hidden: Tensor, is_audio: Tensor, attend: Attend) -> Tensor:
    """Give what the block gives for [batch, frames, width], with zeros in the padding."""
    sizes, attention = is_audio.sum(1).tolist(), block.self_attn
    stride = block.conv.depthwise_conv.stride[0]
    rows = hidden[is_audio]
    _add_feed_forward(rows, block.norm_feed_forward1, block.feed_forward1)

    normed = block.norm_self_att(rows)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    heads = (project(normed).unflatten(1, (-1, attention.head_dim)) for project in projections)
    utterances = zip(*(part.transpose(0, 1).split(sizes, 1) for part in heads))
    attended = torch.cat([attend(*parts).transpose(0, 1) for parts in utterances])
    rows = rows.add_(attention.o_proj(attended.flatten(1)))

    convolved = _convolved(block.conv, block.norm_conv(rows), sizes, stride)
    if stride > 1:  # The residual is averaged over the frames that make one.
        parts = (part[: len(part) // stride * stride] for part in rows.split(sizes))
        rows = torch.cat(list(parts)).unflatten(0, (-1, stride)).mean(1)
        is_audio = is_audio[:, stride - 1 :: stride]
    rows = rows.add_(convolved)

    _add_feed_forward(rows, block.norm_feed_forward2, block.feed_forward2)
    return hidden.new_zeros(*is_audio.shape, rows.shape[1]).index_put_(
        (is_audio,), block.norm_out(rows)
    )


def _add_feed_forward(rows: Tensor, norm: nn.Module, module: Any) -> None:
    """Keep the hidden layer small and single, or each would come as fresh pages from the kernel."""
    is_silu = "silu" in type(module.activation).__name__.lower()
    activate = functools.partial(F.silu, inplace=True) if is_silu else module.activation
    for part in rows.tensor_split(len(rows) // _MOST_ROWS + 1):
        part.add_(module.linear2(activate(module.linear1(norm(part)))), alpha=0.5)


def _convolved(module: Any, rows: Tensor, sizes: list[int], stride: int) -> Tensor:
    """Run a convolution module on utterances that are joined with zeros between them."""
    first, last = (layer for name, layer in module.named_children() if "pointwise" in name)
    depthwise, gated = module.depthwise_conv, F.glu(_pointwise(first, rows), 1)
    gap = gated.new_zeros(depthwise.padding[0], gated.shape[1])
    joined = torch.cat([*(part for own in gated.split(sizes) for part in (gap, own)), gap])
    planes, weight = joined[None, None].permute(0, 3, 1, 2), depthwise.weight[:, :, None]
    result = F.conv2d(planes, weight, depthwise.bias, groups=len(weight))[0, :, 0].T
    starts = itertools.accumulate((size + len(gap) for size in sizes), initial=0)
    kept = [result[at : at + size // stride * stride : stride] for at, size in zip(starts, sizes)]
    return _pointwise(last, getattr(module, "activation", F.silu)(module.norm(torch.cat(kept))))


def _pointwise(layer: Any, rows: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv1d):
        return F.linear(rows, layer.weight[:, :, 0], layer.bias)
    return layer(rows)


def by_distance(scores: Tensor) -> Tensor:
    """Map scores [heads, n, distances from n - 1 down to 1 - n] to [heads, queries, keys]."""
    heads, size, width = scores.shape
    return scores.contiguous().as_strided(
        (heads, size, size), (size * width, width - 1, 1), size - 1
    )
