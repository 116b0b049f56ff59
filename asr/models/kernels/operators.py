"""The fused layers as operators, with their gradients.

Each function here makes its operator's empty outputs, and the function of the same name in `cpu` or
`cuda` fills them. A backward operator gives the gradients of all parameters in one tensor, `sums`.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from asr.support.native import gpu
from asr.support.native.operators import Operator

Gradients = tuple[Tensor | None, ...]

_FILES = {
    "activate": "activation",
    "instance_norm": "utterance_norm",
    "layer_norm": "frame_norm",
    "gated_convolution": "convolution",
    "rotary": "positions",
}
_import = functools.cache(import_module)


def _operator(allocate: Callable[..., Any]) -> Operator:
    file = _FILES[allocate.__name__.removesuffix("_backward")]

    def fill(*arguments: Any) -> None:
        backend = "cuda" if gpu.takes_triton(arguments[0]) else "cpu"
        getattr(_import(f"asr.models.kernels.{backend}.{file}"), allocate.__name__)(*arguments)

    return Operator(fill, allocate)


def _like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _floats(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.float32)


def _keep(ctx: Any, *values: Any) -> None:
    """Keep tensors, which may be None, and after them the settings."""
    tensors = [value for value in values if value is None or isinstance(value, Tensor)]
    ctx.save_for_backward(*tensors)
    ctx.settings = values[len(tensors) :]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _keep(ctx, *inputs)


def _needed(ctx: Any, *gradients: Tensor) -> Gradients:
    """The gradients of the first inputs, with None for all that need none."""
    padded = [*gradients, *[None] * len(ctx.needs_input_grad)]
    return tuple(
        gradient if needed else None for gradient, needed in zip(padded, ctx.needs_input_grad)
    )


@_operator
def activate(
    hidden: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    activation: str,
) -> Tensor:
    return _like(hidden)


@_operator
def activate_backward(
    gradient: Tensor,
    hidden: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    activation: str,
) -> tuple[Tensor, Tensor]:
    return _like(hidden), _floats(hidden, hidden.shape[2])


def _activate_gradients(ctx: Any, gradient: Tensor) -> Gradients:
    return _needed(ctx, *activate_backward(gradient, *ctx.saved_tensors, *ctx.settings))


activate.register_autograd(_activate_gradients, setup_context=_keep_inputs)


@_operator
def instance_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and each channel's mean and reciprocal deviation as [batch, 2, channels]."""
    return _like(hidden), _floats(hidden, hidden.shape[0], 2, hidden.shape[2])


@_operator
def instance_norm_backward(
    gradient: Tensor,
    moments: Tensor,
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    of_residual = hidden.new_empty(0) if residual is None else _like(residual)
    return _like(hidden), of_residual, _floats(hidden, 3, hidden.shape[2])


def _keep_for_instance_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    _keep(ctx, output[1], *inputs[:4], *inputs[5:])


def _instance_norm_gradients(ctx: Any, gradient: Tensor, _of_moments: None) -> Gradients:
    of_hidden, of_residual, sums = instance_norm_backward(
        gradient, *ctx.saved_tensors, *ctx.settings
    )
    of_bias, *of_norm = sums.unbind()
    return _needed(ctx, of_hidden, of_bias, of_residual, *of_norm)


instance_norm.register_autograd(_instance_norm_gradients, setup_context=_keep_for_instance_norm)


@_operator
def layer_norm(
    hidden: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    scale: float,
    silu: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    return _like(hidden, torch.float32), _like(hidden, dtype)


@_operator
def layer_norm_backward(
    of_normed: Tensor,
    of_total: Tensor | None,
    total: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    scale: float,
    silu: bool,
    hidden_dtype: torch.dtype,
    has_residual: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    of_residual = _like(total) if has_residual else total.new_empty(0)
    return _like(total, hidden_dtype), of_residual, _floats(total, 3, total.shape[2])


def _keep_for_layer_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    hidden, _, residual, *rest, _ = inputs
    ctx.set_materialize_grads(False)
    _keep(ctx, output[0], *rest, hidden.dtype, residual is not None)


def _layer_norm_gradients(ctx: Any, of_total: Tensor | None, of_normed: Tensor | None) -> Gradients:
    total, *saved = ctx.saved_tensors
    of_normed = torch.zeros_like(total) if of_normed is None else of_normed
    of_hidden, of_residual, sums = layer_norm_backward(
        of_normed, of_total, total, *saved, *ctx.settings
    )
    of_bias, *of_norm = sums.unbind()
    return _needed(ctx, of_hidden, of_bias, of_residual, *of_norm)


layer_norm.register_autograd(_layer_norm_gradients, setup_context=_keep_for_layer_norm)


@_operator
def gated_convolution(hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    return hidden.new_empty(*hidden.shape[:2], weight.shape[0])


@_operator
def gated_convolution_backward(
    gradient: Tensor, hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """`sums` is flat: the bias's gradient, then the weight's."""
    return _like(hidden), _floats(hidden, bias.numel() + weight.numel())


def _gated_convolution_gradients(ctx: Any, gradient: Tensor) -> Gradients:
    hidden, bias, weight, lengths = ctx.saved_tensors
    of_hidden, sums = gated_convolution_backward(gradient, hidden, bias, weight, lengths)
    of_bias, of_weight = sums.split([bias.numel(), weight.numel()])
    return _needed(ctx, of_hidden, of_bias, of_weight.view(weight.shape))


gated_convolution.register_autograd(_gated_convolution_gradients, setup_context=_keep_inputs)


@_operator
def rotary(
    hidden: Tensor, bias: Tensor, turns: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*hidden.shape[:2], hidden.shape[2] // 3)
    return hidden.new_empty(shape), hidden.new_empty(shape), hidden.new_empty(shape)


@_operator
def rotary_backward(
    of_query: Tensor, of_key: Tensor, of_value: Tensor, turns: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    batch, frames, width = of_query.shape
    return of_query.new_empty(batch, frames, 3 * width), _floats(of_query, 3 * width)


def _keep_for_rotary(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _keep(ctx, *inputs[2:])


def _rotary_gradients(ctx: Any, *gradients: Tensor) -> Gradients:
    return _needed(ctx, *rotary_backward(*gradients, *ctx.saved_tensors))


rotary.register_autograd(_rotary_gradients, setup_context=_keep_for_rotary)
