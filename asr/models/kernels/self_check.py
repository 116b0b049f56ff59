"""Compare a fused layer with its reference, on a tiny ragged batch with a real call's types."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from asr.models.kernels import operators, reference
from asr.support.native.gpu import assert_matches

Layer = Callable[..., Any]

# The first utterance has more frames than one tile of any kernel.
_LENGTHS = (135, 19, 1)
_UNSPECIALISED = ("lengths", "seeds", "dropout", "scale")  # Their values compile no new kernel.


def variant_of(plain: Layer, values: tuple[Any, ...]) -> Hashable:
    return tuple(
        (value.dtype, value.shape[2:] or value.shape[-1]) if isinstance(value, Tensor) else value
        for key, value in zip(_parameter_names(plain), values)
        if key not in _UNSPECIALISED
    )


def check(fused: Layer, plain: Layer, values: tuple[Any, ...], backward: bool = True) -> None:
    """Raise AssertionError if an output or a gradient differs from the reference's."""
    arguments = dict(zip(_parameter_names(plain), values))
    example, device = _example(arguments), arguments["hidden"].device
    dtypes = [value.dtype for value in example.values() if isinstance(value, Tensor)]
    assert_matches(
        _results(fused, example, device, backward),
        _results(plain, example, torch.device("cpu"), backward),
        min(*dtypes, arguments.get("dtype", torch.float32), key=lambda dtype: dtype.itemsize),
    )


@functools.cache
def _parameter_names(layer: Layer) -> list[str]:
    return list(inspect.signature(layer).parameters)


def _example(arguments: dict[str, Any]) -> dict[str, Any]:
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor(_LENGTHS)
    fixed = {"lengths": lengths, "seeds": torch.tensor([1, 2**31, 2**40]), "dropout": 0.25}
    example = {}
    for name, value in arguments.items():
        if name in fixed:
            value = fixed[name]
        elif name in ("hidden", "residual") and value is not None:
            rows = torch.randn(len(lengths), max(_LENGTHS), *value.shape[2:], generator=generator)
            if "lengths" in arguments:
                rows[torch.arange(max(_LENGTHS)) >= lengths[:, None]] = math.nan
            value = rows.to(value.dtype)
        elif isinstance(value, Tensor):
            shape = (max(_LENGTHS), value.shape[1]) if name == "angles" else value.shape
            value = torch.randn(shape, generator=generator).to(value.dtype)
        example[name] = value
    return example


def _results(
    layer: Layer, example: dict[str, Any], device: torch.device, backward: bool
) -> list[Tensor]:
    arguments = {
        key: value.to(device, copy=True) if isinstance(value, Tensor) else value
        for key, value in example.items()
    }
    inputs = [
        value.requires_grad_()
        for key, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point() and key != "angles"
    ]
    outputs = layer(*arguments.values())
    outputs = [outputs] if isinstance(outputs, Tensor) else [o for o in outputs if o.requires_grad]
    if not backward:
        return [output.detach() for output in outputs]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    results = [*outputs, *torch.autograd.grad(outputs, inputs, weights, retain_graph=True)]
    if layer in (operators.layer_norm, reference.layer_norm):
        # The backward kernel has a variant for a total that nothing reads.
        results += torch.autograd.grad(outputs[1], inputs, weights[1])
    return [result.detach() for result in results]
