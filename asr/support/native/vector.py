"""This arithmetic compiles to vector instructions, where libm would cost a call per element."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from asr.support.native.jit import scalar

f32, u32 = np.float32, np.uint32

TILE_ROWS = 4
TILE_COLUMNS = 16


@scalar
def from_bfloat16(word: np.uint16) -> np.float32:
    """Return the float32 whose upper half is `word`."""
    return u32(u32(word) << u32(16)).view(f32)


@scalar
def to_bfloat16(value: np.float32) -> np.uint16:
    """Return a float32's upper half, rounded to nearest, with ties to even."""
    bits = f32(value).view(u32)
    is_odd = u32(bits >> u32(16)) & u32(1)
    rounded = u32(bits + u32(is_odd + u32(0x7FFF))) >> u32(16)
    return np.uint16(u32(0x7FC0) if np.isnan(value) else u32(rounded))


@intrinsic
def maximum(_context: Any, a: Any, b: Any) -> Any:
    """Return the larger float32, in a form that LLVM vectorises as a reduction. It may drop NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = ["nnan", "nsz"]
        greater = builder.fcmp_ordered(">", *arguments, flags=flags)
        return builder.select(greater, *arguments, flags=flags)

    return types.float32(types.float32, types.float32), generate


@scalar
def exp(x: np.float32) -> np.float32:
    """Return e**x to float32 rounding, for x <= 0. It is 0 below -50, so products stay normal."""
    # Adding 1.5 * 2**23 rounds to a whole number and leaves it, plus the bias, in the low bits.
    rounder = f32(1.5 * 2**23 + 127)
    rounded = x * f32(1.4426950408889634) + rounder
    power = rounded - rounder
    # ln 2 in two parts; the first has few enough bits for an exact product.
    r = x - power * f32(0.693359375) + power * f32(2.12194440e-4)
    series = f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))
    series = f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series))
    series = f32(1) + r * (f32(1) + r * series)
    result = series * u32(f32(rounded).view(u32) << u32(23)).view(f32)  # That is 2**power.
    return f32(0) if x < f32(-50) else result


@scalar
def log_add(a: float, b: float) -> tuple[float, np.float32]:
    """Return log(e**a + e**b), and b's share of that sum.

    The scores are float64, because they grow with the utterance. The correction to the larger is
    below ln 2, so float32 holds it to 1e-7 at any length, with twice as many vector lanes.
    """
    gap = -abs(f32(a - b))
    ratio = exp(gap if gap > f32(-100) else f32(-100))  # The gap between two -inf is NaN.
    # log(1 + ratio) = 2 artanh(s), with s at most 1/3.
    s = ratio / (f32(2) + ratio)
    z = s * s if s > f32(1e-5) else f32(0)
    series = f32(2 / 9) + z * (f32(2 / 11) + z * (f32(2 / 13) + z * f32(2 / 15)))
    series = f32(2) + z * (f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * series)))
    share = (f32(1) if b > a else ratio) / (f32(1) + ratio)
    return (b if b > a else a) + s * series, share


@scalar
def flush(probability: np.float32) -> np.float32:
    """Zero a negligible probability before it decays to a subnormal, which is slow on x86."""
    return f32(0) if probability < f32(1e-15) else probability


@intrinsic
def multiply_tile(_context: Any, left: Any, panel: Any, out: Any, column: Any) -> Any:
    """Set out[:, column : column + 16] = left[:, :depth] @ panel, with the sums in registers.

    `left` and `out` are float32 matrices of four contiguous rows, and `panel` is [depth, 16].
    LLVM's loop vectoriser does not keep such a block of sums in registers by itself.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, panel, out = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments)
        )
        index = context.get_value_type(types.intp)
        lanes = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
        first_lane = ir.VectorType(ir.IntType(32), TILE_COLUMNS)(None)

        def address(matrix: Any, row: Any, column: Any, kind: Any) -> Any:
            row_start = builder.mul(row, builder.extract_value(matrix.strides, 0))
            offset = builder.add(row_start, builder.mul(column, index(4)))
            return cgutils.pointer_add(builder, matrix.data, offset, kind.as_pointer())

        sums = [cgutils.alloca_once_value(builder, lanes(None)) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, builder.extract_value(panel.shape, 0)) as loop:
            right = builder.load(address(panel, loop.index, index(0), lanes), align=4)
            for row, total in enumerate(sums):
                value = builder.load(address(left, index(row), loop.index, ir.FloatType()))
                spread = builder.insert_element(lanes(None), value, ir.IntType(32)(0))
                spread = builder.shuffle_vector(spread, spread, first_lane)
                product = builder.fmul(spread, right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row, total in enumerate(sums):
            target = address(out, index(row), arguments[3], lanes)
            builder.store(builder.load(total), target, align=4)
        return context.get_dummy_value()

    return types.void(left, panel, out, types.intp), generate
