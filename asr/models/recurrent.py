"""Run PyTorch's recurrent layers in the ways that stay right, and fast, on cuDNN."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_ONNX_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}  # PyTorch's gates, reordered.


def run_recurrent(layer: Callable[..., Any], inputs: Any, *rest: Any, **named: Any) -> Any:
    """Call a recurrent layer, in float32 where a GPU's autocast asks for bf16.

    Autocast would give cuDNN fp16 instead, whose gradients underflow without a scaled loss.
    """
    wants_bf16 = (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16
    )
    if not (wants_bf16 and inputs.is_cuda):
        return layer(inputs, *rest, **named)
    torch.set_autocast_enabled("cuda", False)
    try:
        return layer(inputs.float(), *rest, **named)
    finally:
        torch.set_autocast_enabled("cuda", True)


def run_one_layer(stack: nn.RNNBase, number: int, inputs: PackedSequence) -> PackedSequence:
    """Run one layer of a stack by itself, so that the dropout between layers can be ours.

    cuDNN builds the state of its own dropout anew after each seeding, which is in every step.
    """
    directions = stack.all_weights[number * (1 + stack.bidirectional) :][: 1 + stack.bidirectional]
    weights = [weight for direction in directions for weight in direction]
    batch = inputs.batch_sizes.tolist()[0]
    zeros = inputs.data.new_zeros(len(directions), batch, stack.hidden_size)
    function = getattr(torch, stack.mode.lower())  # lstm, gru or rnn_tanh.
    state: Tensor | list[Tensor] = [zeros, zeros] if stack.mode == "LSTM" else zeros
    settings = stack.bias, 1, 0.0, stack.training, stack.bidirectional
    outputs = function(inputs.data, inputs.batch_sizes, state, weights, *settings)[0]
    return PackedSequence(outputs, inputs.batch_sizes)


def as_onnx(stack: nn.RNNBase, hidden: Tensor, lengths: Tensor) -> Tensor:
    """Run [batch, frames, ...] through ONNX's own layers, which take lengths, for an export."""
    kind = stack.mode.partition("_")[0]
    order, num_directions = _ONNX_GATES[kind], 1 + stack.bidirectional
    attributes: dict[str, Any] = {"hidden_size": stack.hidden_size}
    attributes["direction"] = "bidirectional" if stack.bidirectional else "forward"
    attributes |= {"linear_before_reset": 1} if kind == "GRU" else {}

    def reordered(gates: Tensor) -> Tensor:
        size = stack.hidden_size
        return torch.cat([gates[gate * size :][:size] for gate in order])

    hidden = hidden.transpose(0, 1)
    for number in range(stack.num_layers):
        directions: Any = stack.all_weights[number * num_directions :][:num_directions]
        weights = (torch.stack([*map(reordered, same)]) for same in zip(*directions))
        inputs, states, *biases = weights
        shape = hidden.shape[0], num_directions, hidden.shape[1], stack.hidden_size
        arguments = hidden, inputs, states, torch.cat(biases, 1), lengths.int()
        outputs = torch.onnx.ops.symbolic(
            kind, arguments, attributes, dtype=hidden.dtype, shape=shape
        )
        hidden = outputs.transpose(1, 2).flatten(2)
    return hidden.transpose(0, 1)


def keep_weights_in_place(model: nn.Module) -> None:
    """Stop recurrent layers from moving their weights into one buffer, as they do on a GPU.

    The weights would leave the storage that ZeRO and FSDP write to, and never see an update.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters = _do_nothing  # type: ignore[method-assign]
            allow_scattered_weights()


def allow_scattered_weights() -> None:
    """Silence cuDNN's warning, at each call, that it must copy scattered weights together."""
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")


def _do_nothing() -> None:
    pass
