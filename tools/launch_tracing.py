"""Count what a GPU would run, on tensors without data.

Autograd accepts only meta tensors on a machine without a GPU, and neither autocast nor the choice
of a fused attention applies to those. `AsOnAGpu` makes those choices as PyTorch does for CUDA.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry
from triton.runtime.jit import KernelInterface

from asr.support.native import gpu

aten = torch.ops.aten
Launch = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_LOWERED = (F.linear, F.conv1d, F.conv2d, F.scaled_dot_product_attention, Tensor.matmul)
_WIDENED = (F.layer_norm, F.softmax, Tensor.softmax, Tensor.sum, Tensor.rsqrt)
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_assert_")


@dataclass
class Count:
    """An operation moves each of its tensors once, so a kernel that reads one twice moves more."""

    operations: int = 0
    bytes: int = 0
    flops: int = 0
    names: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, values: Any, flops: int = 0) -> None:
        self.operations += 1
        self.names[name] += 1
        self.flops += flops
        self.bytes += sum(
            _bytes(value) for value in tree_leaves(values) if isinstance(value, Tensor)
        )


class AsOnAGpu(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._products = mock.patch.object(gpu, "product_dtype", lambda _: dtype)

    def __enter__(self) -> Any:
        self._products.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._products.stop()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOWERED or func in _WIDENED:
            dtype = self.dtype if func in _LOWERED else torch.float32
            args = tree_map_only(
                Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args
            )
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is F.scaled_dot_product_attention and args[0].shape[-1] % 8 == 0:
            return _fused_attention(*args)
        return func(*args, **kwargs)


@contextlib.contextmanager
def counting(on_launch: Launch | None = None) -> Iterator[Count]:
    """Each of our operators counts as the Triton kernels and PyTorch operations inside it."""
    count = Count()

    def launch(kernel: Any, values: tuple[Any, ...], options: dict[str, Any]) -> None:
        count.add(kernel_name(kernel), values)
        if on_launch:
            on_launch(kernel, values, options)

    with instead_of_launching(launch), _Counting(count):
        yield count


def instead_of_launching(launch: Launch) -> contextlib.AbstractContextManager[Any]:
    def with_grid(kernel: Any, _grid: Any) -> Callable[..., None]:
        return lambda *values, **options: launch(kernel, values, options)

    return mock.patch.object(KernelInterface, "__getitem__", with_grid)


def is_kernel(func: Any) -> bool:
    return not func.is_view and not func.overloadpacket.__name__.startswith(_NO_KERNEL)


def kernel_name(kernel: Any) -> str:
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def trace_model(
    model: torch.nn.Module, shape: tuple[int, int, int], dtype: torch.dtype
) -> dict[str, Count]:
    """The forward and the backward pass, for features of this shape."""
    model = model.to("meta").train()
    features, lengths = torch.empty(shape, device="meta"), torch.full(shape[:1], shape[2])
    with counting() as forward, AsOnAGpu(dtype):
        emissions = model(features, lengths)[0]
    gradient = torch.empty_like(emissions)
    with counting() as backward:
        emissions.backward(gradient)
    return {"forward": forward, "backward": backward}


class _Counting(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "asr":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        # The fused optimisers work in place, and not all of them have a meta kernel.
        result = None if name.startswith("_fused_") else func(*args, **kwargs)
        values = tree_leaves([args, kwargs, [] if func._schema.is_mutable else result])
        on_device = any(isinstance(value, Tensor) and value.is_meta for value in values)
        if on_device and is_kernel(func):
            self.count.add(name, values, _flops(func, args, kwargs, result))
        return result


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    if func is aten.convolution_backward.default:  # PyTorch's formula overlooks the groups.
        return 2 * args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _bytes(tensor: Tensor) -> int:
    stored = (size for size, stride in zip(tensor.shape, tensor.stride()) if stride)
    return math.prod(stored) * tensor.element_size() if tensor.is_meta else 0


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    bias = mask.expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]
