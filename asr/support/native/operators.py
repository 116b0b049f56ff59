"""Wrap kernels as `torch.library` operators, which compilers and tracers see as single steps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asr.support.native.gpu import on_device_of


class Operator:
    """An operator registers `torch.ops.asr.NAME`, where NAME is the name of `allocate`.

    `allocate` returns empty outputs for the inputs, and is the fake implementation. The real one
    calls it too, and then `fill` with the inputs, made contiguous, and those outputs. Outside
    tracing and compiling, a call skips the dispatcher, which takes longer than a small kernel.
    """

    def __init__(self, fill: Callable[..., None], allocate: Callable[..., Any]) -> None:
        @functools.wraps(allocate)
        def compute(*inputs: Any) -> Any:
            inputs = tuple([x.contiguous() if isinstance(x, Tensor) else x for x in inputs])
            outputs = allocate(*inputs)
            with on_device_of(inputs[0]):
                fill(*inputs, *(outputs if isinstance(outputs, tuple) else [outputs]))
            return outputs

        self._direct: Callable[..., Any] = compute
        self._name = allocate.__name__
        self.registered = torch.library.custom_op(f"asr::{self._name}", compute, mutates_args=())
        self.registered.register_fake(allocate)

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_traced(inputs[0]):
            return self.registered(*inputs)
        return self._direct(*inputs)

    def register_autograd(
        self, backward: Callable[..., Any], setup_context: Callable[..., None]
    ) -> None:
        self.registered.register_autograd(backward, setup_context=setup_context)
        compute = self._direct

        def forward(ctx: Any, *inputs: Any) -> Any:
            outputs = compute(*inputs)
            setup_context(ctx, inputs, outputs)
            return outputs

        passes = {
            "forward": staticmethod(forward),
            "backward": staticmethod(once_differentiable(backward)),
        }
        function: Any = type(self._name, (torch.autograd.Function,), passes)
        self._direct = function.apply


def operator(fill: Callable[..., None]) -> Callable[[Callable[..., Any]], Operator]:
    return functools.partial(Operator, fill)


def _is_traced(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor or tensor.is_meta or torch._C._len_torch_dispatch_stack() > 0
