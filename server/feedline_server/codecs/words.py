"""Wide loads, copies and counts of bits, which Numba lacks. They obey its bounds checking."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from feedline.fields import Array
from feedline_server.jit.compiled import inlined, intrinsic

RUN = 32
_WORD, _RUN = ir.IntType(64), ir.VectorType(ir.IntType(8), RUN)


def pointer_to(
    context: Any, builder: Any, kind: Any, array: Any, index: Any, pointee: Any, count: int
) -> Any:
    """To `count` items of an array, as one value."""
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        for each in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, each, array.nitems)
    return builder.bitcast(builder.gep(array.data, [index]), pointee.as_pointer())


def _big_endian(builder: Any, word: Any) -> Any:
    return builder.bswap(word) if sys.byteorder == "little" else word


@intrinsic
def load(_: Any, data: Any, index: Any) -> Any:
    """Eight bytes, the first highest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = pointer_to(context, builder, data, arguments[0], arguments[1], _WORD, 8)
        return _big_endian(builder, builder.load(pointer, align=1))

    return types.uint64(data, types.intp), emit


@intrinsic
def copy_until_ff(_: Any, out: Any, at: Any, data: Any, index: Any) -> Any:
    """Copies RUN bytes, and gives the place of the first 0xFF among them, or RUN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, to, source, start = arguments
        run = builder.load(pointer_to(context, builder, data, source, start, _RUN, RUN), align=1)
        builder.store(run, pointer_to(context, builder, out, target, to, _RUN, RUN), align=1)
        found = builder.icmp_unsigned("==", run, ir.Constant(_RUN, [-1] * RUN))
        count = builder.cttz if sys.byteorder == "little" else builder.ctlz
        first = count(builder.bitcast(found, ir.IntType(RUN)), cgutils.false_bit)
        return builder.zext(first, _WORD)

    return types.int64(out, types.intp, data, types.intp), emit


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit


@intrinsic
def lowest_one(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set, or 64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), emit


@intrinsic
def highest_zeros(_: Any, word: Any) -> Any:
    """How many bits are above the highest that is set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), emit


@inlined
def peek(data: Array, position: int) -> np.uint64:
    """At least 57 bits from a bit position on, the first highest."""
    word: np.uint64 = load(data, position >> 3)
    return word << np.uint64(position & 7)
