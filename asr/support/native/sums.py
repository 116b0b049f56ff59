"""Sum a contiguous float32 row in vector lanes, always in the same order."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from asr.support.native.jit import inner

_LANES = 16


@intrinsic
def _sum_of_lanes(_context: Any, rows: Any, zero: Any) -> Any:
    """Sum the rows' product as far as whole vectors reach, in the type of `zero`."""
    if any(row.layout != "C" or row.dtype != types.float32 for row in rows):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[0])
        arrays = [context.make_array(row)(context, builder, v) for row, v in zip(rows, values)]
        narrow = ir.VectorType(ir.FloatType(), _LANES)
        lanes = ir.VectorType(context.get_value_type(zero), _LANES)
        sums = cgutils.alloca_once_value(builder, lanes(None))
        count = builder.udiv(arrays[0].nitems, arrays[0].nitems.type(_LANES))
        with cgutils.for_range(builder, count) as loop:
            offset = builder.mul(loop.index, count.type(4 * _LANES))
            addresses = (
                cgutils.pointer_add(builder, a.data, offset, narrow.as_pointer()) for a in arrays
            )
            term, *factors = (builder.load(address, align=4) for address in addresses)
            for factor in factors:
                term = builder.fmul(term, factor)
            builder.store(builder.fadd(builder.load(sums), builder.fpext(term, lanes)), sums)
        total = builder.load(sums)
        for distance in (8, 4, 2, 1):
            partners = ir.VectorType(ir.IntType(32), _LANES)([i ^ distance for i in range(_LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
        return builder.extract_element(total, ir.IntType(32)(0))

    return zero(rows, zero), generate


@inner
def row_sum(row: ndarray, zero: Any) -> Any:
    """Sum the row in the type of `zero`."""
    total = _sum_of_lanes((row,), zero)
    for i in range(len(row) - len(row) % _LANES, len(row)):
        total += row[i]
    return total


@inner
def row_dot(first: ndarray, second: ndarray) -> np.float32:
    total = _sum_of_lanes((first, second), np.float32(0))
    for i in range(len(first) - len(first) % _LANES, len(first)):
        total += first[i] * second[i]
    return total
