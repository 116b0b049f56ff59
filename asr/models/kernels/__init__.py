"""The models' memory-bound work, fused: numba on a CPU, Triton on a GPU, else the reference.

Each function takes [batch, frames, channels], with `lengths` as a long tensor on the same device.
It computes in float32 whatever the type, never reads the padding, and writes zeros there.
`reference.py` says in plain PyTorch what each computes.
"""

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
    return _run(
        "activate",
        hidden=hidden,
        bias=bias,
        lengths=lengths,
        seeds=mask.seeds_for(hidden),
        dropout=mask.rate,
        activation=activation,
    )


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
    return _run(
        "instance_norm",
        hidden=hidden,
        bias=bias,
        residual=None if residual is None else residual.to(hidden.dtype),
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        lengths=lengths,
        seeds=mask.seeds_for(hidden),
        dropout=mask.rate,
        relu=relu,
    )[0]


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
    return _run(
        "layer_norm",
        hidden=hidden,
        bias=bias,
        residual=residual,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        lengths=lengths,
        seeds=mask.seeds_for(hidden),
        dropout=mask.rate,
        scale=scale,
        silu=silu,
        dtype=dtype,
    )


def gated_convolution(hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    """GLU(hidden + bias), convolved over time with `weight` [channels / 2, kernel frames]."""
    return _run("gated_convolution", hidden=hidden, bias=bias, weight=weight, lengths=lengths)


def rotary(
    hidden: Tensor, bias: Tensor, turns: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The thirds of hidden + bias as queries, keys and values, the first two turned.

    `turns` is [frames, head size]: the cosines, then the sines. An angle turns a channel in a
    head's first half together with its partner in the second.
    """
    return _run("rotary", hidden=hidden, bias=bias, turns=turns, lengths=lengths)


def _run(name: str, **arguments: Any) -> Any:
    """The arguments are in the operator's order. The self-check goes by their names."""
    return getattr(operators if _is_fused(name, arguments) else reference, name)(
        *arguments.values()
    )


def _is_fused(name: str, arguments: dict[str, Any]) -> bool:
    hidden = arguments["hidden"]
    # An exported graph must hold standard operations, and float64 is wanted throughout.
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or hidden.dtype == torch.float64:
        return False
    if not gpu.takes_triton(hidden):
        return hidden.is_cpu and jit.can_launch()
    return gpu.is_sound(
        name,
        hidden,
        variant=lambda: self_check.variant_of(arguments),
        check=lambda: self_check.check(name, arguments),
    )
