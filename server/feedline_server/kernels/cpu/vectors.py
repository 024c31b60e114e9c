"""Vectors of float32 for Numba, which vectorises only simple loops by itself.

They are LLVM's portable vectors, so they compile for any processor. Nothing here checks bounds.
"""

from __future__ import annotations

import functools
import itertools
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from feedline_server.jit.compiled import VECTOR_BYTES, intrinsic
from feedline_server.jit.shuffles import fours_transposed, shuffled

# The pixels that are normalized at once, and the frames of sound that are transformed at once.
SPAN = 8
# The rows that are resized at once, which are the lanes of a register.
ROWS = VECTOR_BYTES // 4
# Of each of those rows, the pixels that are blended at once.
PIXELS = 4
# The pixels that are mirrored at once.
RUN = 16
# The levels of one row that are blended at once.
LINE = 32

_FLOAT, _BYTE, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(32)
# Of each byte of a word, in the order of their addresses.
_SHIFTS = (0, 8, 16, 24) if sys.byteorder == "little" else (24, 16, 8, 0)


class _Floats(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(_Floats)
class _FloatsModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, floats: _Floats) -> None:
        super().__init__(manager, floats, ir.VectorType(_FLOAT, floats.lanes))


def _pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _each(builder: Any, number: Any, vector_type: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector_type, ir.Undefined), number, _INT(0))
    return shuffled(builder, first, first, [0] * vector_type.count)


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """After the squares of four, it swaps each higher bit of the row's number with the lane's."""
    count = len(rows)
    rows = [row for n in range(0, count, 4) for row in fours_transposed(builder, rows[n : n + 4])]
    for bit in (4, 8)[: count // 8]:
        lower = [n + (count - bit) * bool(n & bit) for n in range(count)]
        upper = [n + (count if n & bit else bit) for n in range(count)]
        for low in (number for number in range(count) if not number & bit):
            both = rows[low], rows[low + bit]
            rows[low], rows[low + bit] = (shuffled(builder, *both, each) for each in (lower, upper))
    return rows


def _load(context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int) -> Any:
    """Floats, or bytes as floats."""
    floats = ir.VectorType(_FLOAT, lanes)
    if kind.dtype == types.float32:
        return builder.load(_pointer(context, builder, kind, array, index, floats), align=4)
    pointer = _pointer(context, builder, kind, array, index, ir.VectorType(_BYTE, lanes))
    whole = builder.zext(builder.load(pointer, align=1), ir.VectorType(_INT, lanes))
    return builder.sitofp(whole, floats)


@intrinsic
def load_pixel(_: Any, levels: Any, index: Any) -> Any:
    """Four bytes, as floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, levels, arguments[0], arguments[1], 4)

    return _Floats(4)(levels, types.intp), emit


@intrinsic
def load_line(_: Any, levels: Any, index: Any) -> Any:
    """LINE bytes, as floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, levels, arguments[0], arguments[1], LINE)

    return _Floats(LINE)(levels, types.intp), emit


@intrinsic
def weigh_four(_: Any, levels: Any, index: Any, stride: Any, across: Any, down: Any) -> Any:
    """The weighted sum of a square of four by four pixels. It reads 16 bytes of each row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, step, *weights = arguments
        rows = []
        for weight in cgutils.unpack_tuple(builder, weights[1]):
            row = _load(context, builder, levels, array, at, 16)
            rows.append(builder.fmul(row, _each(builder, weight, row.type)))
            at = builder.add(at, step)
        line, columns = functools.reduce(builder.fadd, rows), []
        for number, weight in enumerate(cgutils.unpack_tuple(builder, weights[0])):
            pixel = shuffled(builder, line, line, range(3 * number, 3 * number + 4))
            columns.append(builder.fmul(pixel, _each(builder, weight, pixel.type)))
        return functools.reduce(builder.fadd, columns)

    four = types.UniTuple(types.float32, 4)
    return _Floats(4)(levels, types.intp, types.intp, four, four), emit


@intrinsic
def copy_reversed(_: Any, target: Any, index: Any, source: Any, start: Any) -> Any:
    """Copies RUN pixels, with the last one first."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        run = ir.VectorType(_BYTE, 3 * RUN)
        of = _pointer(context, builder, source, arguments[2], arguments[3], run)
        pixels = builder.load(of, align=1)
        order = [3 * pixel + channel for pixel in reversed(range(RUN)) for channel in range(3)]
        to = _pointer(context, builder, target, arguments[0], arguments[1], run)
        builder.store(shuffled(builder, pixels, pixels, order), to, align=1)

    return types.void(target, types.intp, source, types.intp), emit


@intrinsic
def store_run(_: Any, floats: Any, index: Any, run: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, value = arguments
        builder.store(value, _pointer(context, builder, floats, array, at, value.type), align=4)

    return types.void(floats, types.intp, run), emit


def _weighed(values: Any, places: Any, weights: Any, count: int, spans: int) -> Any:
    """For each of `count` places: the `spans` vectors that lie `shift` after it, times its weight.

    The weights begin at `first`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, starts, shift, factors, first = arguments
        products = []
        for number in map(first.type, range(count)):
            place = builder.load(_pointer(context, builder, places, starts, number, first.type))
            index = builder.add(first, number)
            weight = builder.load(_pointer(context, builder, weights, factors, index, _FLOAT))
            for span in range(spans):
                index = builder.add(builder.add(place, shift), place.type(ROWS * span))
                own = _load(context, builder, values, array, index, ROWS)
                products.append(builder.fmul(own, _each(builder, weight, own.type)))
        return context.make_tuple(builder, signature.return_type, products)

    given = values, places, types.intp, weights, types.intp
    return types.UniTuple(_Floats(ROWS), count * spans)(*given), emit


@intrinsic
def weigh_rows(_: Any, levels: Any, places: Any, shift: Any, weights: Any, first: Any) -> Any:
    """A square: ROWS bytes from each of ROWS rows."""
    return _weighed(levels, places, weights, ROWS, 1)


@intrinsic
def store_columns(_: Any, floats: Any, index: Any, square: Any) -> Any:
    """A vector for each column of a square, end to end."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, value = arguments
        for column in _transposed(builder, cgutils.unpack_tuple(builder, value)):
            pointer = _pointer(context, builder, floats, array, at, column.type)
            builder.store(column, pointer, align=4)
            at = builder.add(at, at.type(ROWS))

    return types.void(floats, types.intp, square), emit


@intrinsic
def weigh_pixels(_: Any, floats: Any, places: Any, shift: Any, weights: Any, first: Any) -> Any:
    """A tile: for each of PIXELS pixels, the three vectors that `store_columns` wrote for it."""
    return _weighed(floats, places, weights, PIXELS, 3)


def _rounded(builder: Any, floats: Any) -> Any:
    """To levels, as int32."""
    lanes = floats.type.count
    wide = ir.VectorType(_INT, lanes)
    whole = builder.fptosi(builder.fadd(floats, ir.Constant(floats.type, 0.5)), wide)
    for name, bound in (("smax", 0), ("smin", 255)):
        clamp = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(wide, [wide, wide]), f"llvm.{name}.v{lanes}i32"
        )
        whole = builder.call(clamp, [whole, ir.Constant(wide, bound)])
    return whole


@intrinsic
def store_levels(_: Any, levels: Any, index: Any, floats: Any) -> Any:
    """Rounds to levels, and writes a byte for each lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        run = builder.trunc(_rounded(builder, arguments[2]), ir.VectorType(_BYTE, floats.lanes))
        to = _pointer(context, builder, levels, arguments[0], arguments[1], run.type)
        builder.store(run, to, align=1)

    return types.void(levels, types.intp, floats), emit


@intrinsic
def store_tile(_: Any, levels: Any, index: Any, stride: Any, tile: Any) -> Any:
    """Rounds to levels, and writes 16 bytes to each of ROWS rows. The first 12 are its pixels."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, step, value = arguments
        rounded = [_rounded(builder, each) for each in cgutils.unpack_tuple(builder, value)]
        shifted = [
            builder.shl(each, ir.Constant(each.type, _SHIFTS[number % 4]))
            for number, each in enumerate(rounded)
        ]
        words = [functools.reduce(builder.or_, shifted[n : n + 4]) for n in (0, 4, 8)]
        fours = fours_transposed(builder, [*words, words[-1]])
        for first, own in itertools.product(range(0, ROWS, 4), fours):
            row = shuffled(builder, own, own, range(first, first + 4))
            builder.store(row, _pointer(context, builder, levels, array, at, row.type), align=1)
            at = builder.add(at, step)

    return types.void(levels, types.intp, types.intp, tile), emit


@intrinsic
def load_normalized(_: Any, levels: Any, index: Any, mean: Any, std: Any) -> Any:
    """Every third of 3 * SPAN bytes, with the values that `Finish.values` has for them."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, centre, spread = arguments
        pointer = _pointer(context, builder, levels, array, at, ir.VectorType(_BYTE, 3 * SPAN))
        pixels = builder.load(pointer, align=1)
        channel = shuffled(builder, pixels, pixels, range(0, 3 * SPAN, 3))
        whole = builder.zext(channel, ir.VectorType(_INT, SPAN))
        floats = builder.sitofp(whole, ir.VectorType(_FLOAT, SPAN))
        # For each of the 256 levels, this sum rounds as dividing by 255 does, and takes less time.
        parts = (ir.Constant(floats.type, each) for each in (257 / 65536, 1 / 255 - 257 / 65536))
        shares = builder.fadd(*(builder.fmul(floats, part) for part in parts))
        centred = builder.fsub(shares, _each(builder, centre, floats.type))
        return builder.fdiv(centred, _each(builder, spread, floats.type))

    return _Floats(SPAN)(levels, types.intp, types.float32, types.float32), emit


@intrinsic
def load_span(_: Any, floats: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, floats, arguments[0], arguments[1], SPAN)

    return _Floats(SPAN)(floats, types.intp), emit


@intrinsic
def load_columns(_: Any, floats: Any, index: Any, stride: Any) -> Any:
    """The columns of a square of SPAN rows, which begin `stride` apart."""
    if (floats.dtype, floats.layout) != (types.float32, "C"):
        raise TypeError("only contiguous float32 can be loaded as vectors")
    result = types.UniTuple(_Floats(SPAN), SPAN)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, step = arguments
        starts = [builder.add(at, builder.mul(step, step.type(row))) for row in range(SPAN)]
        rows = [_load(context, builder, floats, array, start, SPAN) for start in starts]
        return context.make_tuple(builder, result, _transposed(builder, rows))

    return result(floats, types.intp, types.intp), emit


def _by_lane(instruction: str, first: Any, second: Any) -> Any:
    """`second` is a vector like the first, or one number for all its lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        right = right if second == first else _each(builder, right, left.type)
        return getattr(builder, instruction)(left, right)

    return first(first, first if second == first else types.float32), emit


@intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    return _by_lane("fadd", first, second)


@intrinsic
def add_each(_: Any, first: Any, second: Any) -> Any:
    """For two tuples of vectors."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = map(builder.fadd, *(cgutils.unpack_tuple(builder, each) for each in arguments))
        return context.make_tuple(builder, first, list(sums))

    return first(first, first), emit


@intrinsic
def subtract(_: Any, first: Any, second: Any) -> Any:
    return _by_lane("fsub", first, second)


@intrinsic
def scale(_: Any, first: Any, second: Any) -> Any:
    return _by_lane("fmul", first, second)
