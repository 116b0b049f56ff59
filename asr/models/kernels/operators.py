"""Register the fused layers and their gradients as operators.

Each function here allocates its operator's outputs, and the kernel that its decorator names fills
them. A backward operator returns the gradients of all parameters in one tensor, `sums`.
"""

from typing import Any

import torch
from torch import Tensor

from asr.support.native import gpu
from asr.support.native.operators import operator

Gradients = tuple[Tensor | None, ...]


def _backend(args: tuple[Any, ...]):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Import the kernels on first use. With no annotation, an editor infers the two packages."""
    if gpu.takes_triton(args[0]):
        from asr.models.kernels import cuda as backend
    else:
        from asr.models.kernels import cpu as backend  # type: ignore[no-redef]
    return backend


def _like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _save(ctx: Any, *values: Any) -> None:
    """Save the leading tensors, which may be None, and the settings after them, for backward."""
    tensors = [value for value in values if value is None or isinstance(value, Tensor)]
    ctx.save_for_backward(*tensors)
    ctx.settings = values[len(tensors) :]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save(ctx, *inputs)


def _if_needed(ctx: Any, *gradients: Tensor | None) -> Gradients:
    """Return a gradient for each input, given those of the first, with None where unneeded."""
    padded = [*gradients, *[None] * len(ctx.needs_input_grad)]
    return tuple(
        gradient if needed else None for gradient, needed in zip(padded, ctx.needs_input_grad)
    )


@operator(lambda *args: _backend(args).activation.activate(*args))
def activate(
    hidden: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    seeds: Tensor | None,
    dropout: float,
    activation: str,
) -> Tensor:
    return _like(hidden)


@operator(lambda *args: _backend(args).activation.activate_backward(*args))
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
    return _if_needed(ctx, *activate_backward(gradient, *ctx.saved_tensors, *ctx.settings))


activate.register_autograd(_activate_gradients, setup_context=_save_inputs)


@operator(lambda *args: _backend(args).utterance_norm.instance_norm(*args))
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
    """Allocate the output, and [batch, 2, channels] for the means and reciprocal deviations."""
    return _like(hidden), _floats(hidden, hidden.shape[0], 2, hidden.shape[2])


@operator(lambda *args: _backend(args).utterance_norm.instance_norm_backward(*args))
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
    grad_residual = hidden.new_empty(0) if residual is None else _like(residual)
    return _like(hidden), grad_residual, _floats(hidden, 3, hidden.shape[2])


def _save_instance_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    _save(ctx, output[1], *inputs[:4], *inputs[5:])


def _instance_norm_gradients(ctx: Any, gradient: Tensor, _grad_moments: None) -> Gradients:
    grad_hidden, grad_residual, sums = instance_norm_backward(
        gradient, *ctx.saved_tensors, *ctx.settings
    )
    grad_bias, *grad_norm = sums.unbind()
    return _if_needed(ctx, grad_hidden, grad_bias, grad_residual, *grad_norm)


instance_norm.register_autograd(_instance_norm_gradients, setup_context=_save_instance_norm)


@operator(lambda *args: _backend(args).frame_norm.layer_norm(*args))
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


@operator(lambda *args: _backend(args).frame_norm.layer_norm_backward(*args))
def layer_norm_backward(
    grad_normed: Tensor,
    grad_total: Tensor | None,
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
    grad_residual = _like(total) if has_residual else total.new_empty(0)
    return _like(total, hidden_dtype), grad_residual, _floats(total, 3, total.shape[2])


def _save_layer_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    hidden, _, residual, *rest, _ = inputs
    ctx.set_materialize_grads(False)
    _save(ctx, output[0], *rest, hidden.dtype, residual is not None)


def _layer_norm_gradients(ctx: Any, *gradients: Tensor | None) -> Gradients:
    grad_total, grad_normed = gradients
    total, *saved = ctx.saved_tensors
    grad_normed = torch.zeros_like(total) if grad_normed is None else grad_normed
    grad_hidden, grad_residual, sums = layer_norm_backward(
        grad_normed, grad_total, total, *saved, *ctx.settings
    )
    grad_bias, *grad_norm = sums.unbind()
    return _if_needed(ctx, grad_hidden, grad_bias, grad_residual, *grad_norm)


layer_norm.register_autograd(_layer_norm_gradients, setup_context=_save_layer_norm)


@operator(lambda *args: _backend(args).convolution.gated_convolution(*args))
def gated_convolution(hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    return hidden.new_empty(*hidden.shape[:2], weight.shape[0])


@operator(lambda *args: _backend(args).convolution.gated_convolution_backward(*args))
def gated_convolution_backward(
    gradient: Tensor, hidden: Tensor, bias: Tensor, weight: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Allocate the gradients. `sums` is flat: the bias's gradient, then the weight's."""
    return _like(hidden), _floats(hidden, bias.numel() + weight.numel())


def _gated_convolution_gradients(ctx: Any, gradient: Tensor) -> Gradients:
    hidden, bias, weight, lengths = ctx.saved_tensors
    grad_hidden, sums = gated_convolution_backward(gradient, hidden, bias, weight, lengths)
    grad_bias, grad_weight = sums.split([bias.numel(), weight.numel()])
    return _if_needed(ctx, grad_hidden, grad_bias, grad_weight.view(weight.shape))


gated_convolution.register_autograd(_gated_convolution_gradients, setup_context=_save_inputs)


@operator(lambda *args: _backend(args).depthwise.convolve(*args))
def depthwise(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    time_stride: int,
    stride: int,
    padding: int,
    dtype: torch.dtype,
) -> Tensor:
    batch, frames, height, _ = hidden.shape
    sizes = (frames + 2 * padding - 3) // time_stride + 1, (height - 1) // stride + 1
    return hidden.new_empty(batch, *sizes, weight.shape[0], dtype=dtype)


@operator(lambda *args: _backend(args).depthwise.input_gradient(*args))
def depthwise_input_gradient(
    gradient: Tensor, hidden: Tensor, weight: Tensor, time_stride: int, stride: int, padding: int
) -> Tensor:
    return _like(hidden)


@operator(lambda *args: _backend(args).depthwise.parameter_gradients(*args))
def depthwise_parameter_gradients(
    gradient: Tensor, hidden: Tensor, time_stride: int, stride: int, padding: int
) -> Tensor:
    """Allocate `sums`, with a row for each of the nine taps, and then the bias's."""
    return _floats(hidden, 10, gradient.shape[3])


def _depthwise_gradients(ctx: Any, gradient: Tensor) -> Gradients:
    (hidden, weight, _), steps = ctx.saved_tensors, ctx.settings[:3]
    gradient = gradient.contiguous()  # Or each of the two operators would copy it.
    sums = depthwise_parameter_gradients(gradient, hidden, *steps)
    is_needed = ctx.needs_input_grad[0]  # That of the features seldom is.
    grad_hidden = depthwise_input_gradient(gradient, hidden, weight, *steps) if is_needed else None
    return _if_needed(ctx, grad_hidden, sums[:9].T.reshape(weight.shape).contiguous(), sums[9])


depthwise.register_autograd(_depthwise_gradients, setup_context=_save_inputs)


@operator(lambda *args: _backend(args).positions.rotary(*args))
def rotary(
    hidden: Tensor, bias: Tensor, angles: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*hidden.shape[:2], hidden.shape[2] // 3)
    return hidden.new_empty(shape), hidden.new_empty(shape), hidden.new_empty(shape)


@operator(lambda *args: _backend(args).positions.rotary_backward(*args))
def rotary_backward(
    grad_query: Tensor, grad_key: Tensor, grad_value: Tensor, angles: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    batch, frames, width = grad_query.shape
    return grad_query.new_empty(batch, frames, 3 * width), _floats(grad_query, 3 * width)


def _save_rotary(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save(ctx, *inputs[2:])


def _rotary_gradients(ctx: Any, *gradients: Tensor) -> Gradients:
    return _if_needed(ctx, *rotary_backward(*gradients, *ctx.saved_tensors))


rotary.register_autograd(_rotary_gradients, setup_context=_save_rotary)
