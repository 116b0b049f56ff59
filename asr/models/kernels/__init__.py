"""The models' memory-bound work, fused: numba on a CPU, Triton on a GPU, else the reference.

Each function takes [batch, frames, channels], with `lengths` as a long tensor on the same device.
It computes in float32 whatever the type, never reads the padding, and writes zeros there.
`reference.py` says in plain PyTorch what each computes.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from asr.models.dropout import NO_MASK, Mask
from asr.models.kernels import operators, reference, self_check
from asr.support.native import gpu, jit


def activate(
    hidden: Tensor, bias: Tensor | None, lengths: Tensor, activation: str, mask: Mask = NO_MASK
) -> Tensor:
    """dropout(activation(hidden + bias)), where the activation is "relu", "silu" or "none"."""
    return _run("activate", hidden, bias, lengths, mask.seeds_for(hidden), mask.rate, activation)


def instance_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: nn.Module,
    lengths: Tensor,
    relu: bool,
    mask: Mask = NO_MASK,
) -> Tensor:
    """residual + dropout(hidden + bias, after a ReLU or not), normalised over its own frames."""
    residual = None if residual is None else residual.to(hidden.dtype)
    inputs = hidden, bias, residual, norm.weight, norm.bias, lengths
    return _run("instance_norm", *inputs, mask.seeds_for(hidden), mask.rate, relu)[0]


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
    """residual + scale * dropout(hidden + bias) in float32, and its norm in `dtype`."""
    inputs = hidden, bias, residual, norm.weight, norm.bias, lengths
    return _run("layer_norm", *inputs, mask.seeds_for(hidden), mask.rate, scale, silu, dtype)


def gated_convolution(hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    """GLU(hidden + bias), convolved over time with `weight` [channels / 2, kernel frames]."""
    return _run("gated_convolution", hidden, bias, weight, lengths)


def rotary(
    hidden: Tensor, bias: Tensor, turns: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The thirds of hidden + bias as queries, keys and values, the first two turned.

    `turns` is [frames, head size]: the cosines, then the sines. An angle turns a channel in a
    head's first half together with its partner in the second.
    """
    return _run("rotary", hidden, bias, turns, lengths)


def _run(name: str, *arguments: Any) -> Any:
    return getattr(operators if _is_fused(name, arguments) else reference, name)(*arguments)


def _is_fused(name: str, arguments: tuple[Any, ...]) -> bool:
    hidden = arguments[0]
    # An exported graph must hold standard operations, and float64 is wanted throughout.
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or hidden.dtype == torch.float64:
        return False
    if not gpu.takes_triton(hidden):
        return hidden.is_cpu and jit.can_launch()
    return gpu.is_sound(
        name,
        hidden,
        variant=lambda: self_check.variant_of(name, arguments),
        check=functools.partial(self_check.check, name, arguments),
    )
