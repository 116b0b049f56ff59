"""Fuse the models' memory-bound layers: numba on a CPU, Triton on a GPU, else the reference.

All but `depthwise` take [batch, frames, channels], with `lengths` as a long tensor on the same
device. They compute in float32 whatever the type, never read the padding, and write zeros there.
`reference.py` says in plain PyTorch what each computes.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from asr.models.base import NO_MASK, Mask
from asr.models.kernels import operators, reference, self_check
from asr.models.kernels.self_check import Layer
from asr.support.native import gpu, jit


def activate(
    hidden: Tensor, bias: Tensor | None, lengths: Tensor, activation: str, mask: Mask = NO_MASK
) -> Tensor:
    """Return dropout(activation(hidden + bias)). The activation is "relu", "silu" or "none"."""
    arguments = hidden, bias, lengths, mask.seeds, mask.rate, activation
    return _call(operators.activate, reference.activate, *arguments)


def instance_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: nn.Module,
    lengths: Tensor,
    relu: bool,
    mask: Mask = NO_MASK,
) -> Tensor:
    """Normalise residual + dropout(hidden + bias, after an optional ReLU) over each utterance."""
    residual = None if residual is None else residual.to(hidden.dtype)
    inputs = hidden, bias, residual, norm.weight, norm.bias, lengths
    settings = mask.seeds, mask.rate, relu
    return _call(operators.instance_norm, reference.instance_norm, *inputs, *settings)[0]


def layer_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: nn.Module,
    lengths: Tensor,
    dtype: torch.dtype,
    mask: Mask = NO_MASK,
    scale: float = 1.0,
    silu: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return residual + scale * dropout(hidden + bias) in float32, and its norm in `dtype`."""
    inputs = hidden, bias, residual, norm.weight, norm.bias, lengths
    settings = mask.seeds, mask.rate, scale, silu, dtype
    return _call(operators.layer_norm, reference.layer_norm, *inputs, *settings)


def gated_convolution(hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    """Convolve GLU(hidden + bias) over time with `weight` [channels / 2, kernel frames]."""
    inputs = hidden, bias, weight, lengths
    return _call(operators.gated_convolution, reference.gated_convolution, *inputs)


def depthwise(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, strides: tuple[int, int], padding: int
) -> Tensor:
    """Convolve each channel of [batch, frames, height, channels or 1] with its 3 x 3 weight.

    Only a GPU has this kernel, which reads the padding too. cuDNN would compile one of its own for
    each shape of batch, which takes a second. `padding` is that in time.
    """
    arguments = hidden, weight, bias, *strides, padding, gpu.product_dtype(hidden)
    return _call(operators.depthwise, reference.depthwise, *arguments)


def rotary(
    hidden: Tensor, bias: Tensor, rotary_angles: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Split hidden + bias into queries, keys and values, and rotate the queries and keys.

    `rotary_angles` is [frames, head size]: the cosines, then the sines. An angle rotates a channel
    in a head's first half together with its partner in the second.
    """
    return _call(operators.rotary, reference.rotary, hidden, bias, rotary_angles, lengths)


def _call(fused: Layer, plain: Layer, *arguments: Any) -> Any:
    return (fused if _is_fused(fused, plain, arguments) else plain)(*arguments)


def _is_fused(fused: Layer, plain: Layer, arguments: tuple[Any, ...]) -> bool:
    hidden = arguments[0]
    # An exported graph must hold standard operations, and only the reference computes in float64.
    if torch.compiler.is_exporting() or hidden.dtype == torch.float64:
        return False
    if not gpu.takes_triton(hidden):
        return hidden.is_cpu and jit.can_launch()
    return gpu.passes_self_check(
        plain.__name__,
        hidden,
        variant=lambda: self_check.variant_of(plain, arguments),
        check=functools.partial(self_check.check, fused, plain, arguments),
    )
