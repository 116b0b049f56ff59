"""Decide whether a Triton kernel or its reference runs, and remember each fall back."""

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

fallbacks: dict[str, str] = {}  # Each kernel that gave way to its reference here, and why.
_verdicts: dict[Hashable, bool] = {}


def takes_triton(tensor: Tensor) -> bool:
    """Tensors without data take a GPU's path, so that a trace shows what a GPU would run."""
    return tensor.is_cuda or tensor.is_meta


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device. Under its interpreter, tensors are on the host."""
    is_elsewhere = tensor.is_cuda and tensor.get_device() != torch.cuda.current_device()
    return torch.cuda.device(tensor.device) if is_elsewhere else contextlib.nullcontext()


def tiles(size: int, tile: int) -> int:
    """`triton.cdiv`, which on the host takes microseconds of each launch."""
    return -(-size // tile)


def power_of_two(size: int) -> int:
    """Likewise `triton.next_power_of_2`."""
    return 1 << (size - 1).bit_length()


def is_sound(
    name: str, tensor: Tensor, variant: Callable[[], Hashable], check: Callable[[bool], None]
) -> bool:
    """Whether this kernel passes `check`, which runs once for each device and variant.

    Triton compiles a kernel anew for other types and block sizes, and one of them may be wrong
    where the others are right. `variant` gives all that decides which is launched. `check` is
    told whether to check gradients too, which inference should not wait to compile.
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
        warnings.warn(f"The {name} kernel gives way to its slow reference: {reason}", stacklevel=2)


def assert_matches(results: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> None:
    """Each result's error is held to the rounding of `dtype`, relative to its largest value."""
    tolerance = 1e-3 if dtype.itemsize > 2 else 3e-2
    for result, wanted in zip(results, expected, strict=True):
        largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
        allowed = tolerance * largest + 1e-5 if wanted.is_floating_point() else 0
        torch.testing.assert_close(result.cpu(), wanted, rtol=0, atol=allowed)


def _check_on(tensor: Tensor, check: Callable[[], None]) -> None:
    with on_device_of(tensor):
        check()
