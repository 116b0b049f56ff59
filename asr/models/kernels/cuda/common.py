"""The fused layers' Triton kernels share these helpers."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from asr.models import base
from asr.models.kernels import reference

EPSILON = tl.constexpr(reference.EPSILON)
_WEYL_STEP = tl.constexpr(base.WEYL_STEP)
_FIRST_FACTOR = tl.constexpr(base.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(base.SECOND_FACTOR)

# These arguments change from batch to batch, or may lie anywhere in a larger buffer.
_UNSPECIALISED = (
    *("batch", "frames", "out_frames", "threshold", "lengths", "seeds"),
    *("bias", "weight", "norm_weight", "norm_bias"),
)


def kernel(function: Callable[..., None]) -> Any:
    """Compile a kernel for its types, widths and block sizes alone, which the self-check covers."""
    names = [name for name in inspect.signature(function).parameters if name in _UNSPECIALISED]
    profile_name = function.__module__.rpartition(".")[2] + function.__name__
    return triton.jit(function, do_not_specialize=names, repr=lambda _: profile_name)


def mask_arguments(lengths: Tensor, seeds: Tensor | None, rate: float) -> tuple[Any, ...]:
    """Return `lengths`, `seeds`, `threshold` and `gain`. Evaluation reuses training's kernels."""
    if seeds is None:
        return lengths, lengths, 0, 1.0
    return lengths, seeds, *base.threshold_and_gain(rate)


@triton.jit
def tile_of(
    lengths: tl.tensor,
    b: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the offsets of frames t and channels c, and masks for the tensor and the audio."""
    offsets = (b.to(tl.int64) * frames + t[:, None]) * width + c[None, :]
    inside = (t < frames)[:, None] & (c < width)[None, :]
    return offsets, inside, inside & (t < tl.load(lengths + b))[:, None]


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def read_vector(vector: tl.tensor, c: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Read a vector as [1, channels], or return zeros if it is None."""
    values = tl.zeros(c.shape, tl.float32)
    if vector is not None:
        values = read(vector + c, c < width)
    return values[None, :]


@triton.jit
def _hash(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> 13)) * _SECOND_FACTOR
    return bits ^ (bits >> 16)


@triton.jit
def kept(
    seed: tl.tensor, t: tl.tensor, c: tl.tensor, width: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Return which elements dropout keeps, as `asr.models.base` defines it."""
    indices = (t[:, None] * width + c[None, :]).to(tl.uint32)
    bits = _hash(indices * _WEYL_STEP + _hash(seed.to(tl.uint32)))
    return (bits >> 8).to(tl.int32) >= threshold


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    gate = tl.sigmoid(x)
    return gate * (1 + x * (1 - gate))
