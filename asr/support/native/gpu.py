"""Decide whether a Triton kernel or its reference runs, and record each fallback."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

HAS_TRITON = importlib.util.find_spec("triton") is not None

fallbacks: dict[str, str] = {}  # Why each kernel fell back to its reference in this process.
_verdicts: dict[Hashable, bool] = {}


def takes_triton(tensor: Tensor) -> bool:
    """Return True on a GPU, and for a meta tensor, so that a trace shows what a GPU would run."""
    return tensor.is_cuda or tensor.is_meta


def product_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which autocast would multiply this tensor."""
    device = "cpu" if tensor.is_meta else tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Make the tensor's GPU current, as Triton launches there. Its interpreter needs no GPU."""
    is_elsewhere = tensor.is_cuda and tensor.get_device() != torch.cuda.current_device()
    return torch.cuda.device(tensor.device) if is_elsewhere else contextlib.nullcontext()


def tiles(size: int, tile: int) -> int:
    """Divide, rounding up. `triton.cdiv` would add microseconds to each launch."""
    return -(-size // tile)


def power_of_two(size: int) -> int:
    """Round up to a power of two, faster than `triton.next_power_of_2` does on the host."""
    return 1 << (size - 1).bit_length()


def passes_self_check(
    name: str, tensor: Tensor, variant: Callable[[], Hashable], check: Callable[[bool], None]
) -> bool:
    """Return whether the kernel passes `check`, which runs once for each device and variant.

    Triton recompiles a kernel for other types and block sizes, and one variant may be wrong where
    the others are right. `variant` returns everything that selects the variant. `check`'s argument
    says whether to check gradients too, which inference should not wait to compile.
    """
    if torch.compiler.is_compiling() or tensor.is_meta or isinstance(tensor, FakeTensor):
        return HAS_TRITON and name not in fallbacks
    key = name, tensor.device, variant(), True
    if key not in _verdicts and not torch.is_grad_enabled():
        key = *key[:-1], False
    if key not in _verdicts:
        # A new thread is free of the caller's autocast, no_grad and activation checkpointing.
        with ThreadPoolExecutor(1, "self-check") as thread:
            error = thread.submit(_check_on, tensor, functools.partial(check, key[-1])).exception()
        _verdicts[key] = error is None
        if error:
            reason = str(error).strip().partition("\n")[0]
            fall_back(name, f"its check failed with {type(error).__name__}: {reason}")
    return _verdicts[key]


def fall_back(name: str, reason: str) -> None:
    if name not in fallbacks:
        fallbacks[name] = reason
        warnings.warn(f"The {name} kernel falls back to its slow reference: {reason}", stacklevel=2)


def assert_matches(results: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> None:
    """Assert that each result is within `dtype`'s rounding, relative to its largest value."""
    tolerance = 1e-3 if dtype.itemsize > 2 else 3e-2
    for result, reference in zip(results, expected, strict=True):
        largest = float(reference.nan_to_num(0, 0, 0).abs().max())
        allowed = tolerance * largest + 1e-5 if reference.is_floating_point() else 0
        torch.testing.assert_close(result.cpu(), reference, rtol=0, atol=allowed)


def _check_on(tensor: Tensor, check: Callable[[], None]) -> None:
    with on_device_of(tensor):
        check()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting, except towards the host, where the data is read at once."""
    return tensor.to(device, non_blocking=device.type != "cpu")
