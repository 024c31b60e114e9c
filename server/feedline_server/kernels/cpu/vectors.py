"""Vectors of float32 for Numba, which vectorises only simple loops by itself.

They are LLVM's portable vectors, so they compile for any processor. Nothing here checks bounds.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from feedline_server.jit.compiled import intrinsic

# Samples of a row that are blended at once.
RUN = 32
# Rows whose pixels are blended at once. Each pixel takes four lanes, the last of them unused.
ROWS = 4
# Pixels that are normalized at once, and frames of sound that are transformed at once.
SPAN = 8

_FLOAT, _BYTE, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(32)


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


def _load_rows(
    context: Any, builder: Any, floats: Any, arguments: Any, count: int, lanes: int
) -> list[Any]:
    """`arguments` are the array, the first row's index, and the stride between rows."""
    (array, at, step), pointee, rows = arguments, ir.VectorType(_FLOAT, lanes), []
    for _ in range(count):
        rows.append(builder.load(_pointer(context, builder, floats, array, at, pointee), align=4))
        at = builder.add(at, step)
    return rows


def _lanes(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    mask = list(indices)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(mask)), mask))


def _each(builder: Any, number: Any, vector_type: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector_type, ir.Undefined), number, _INT(0))
    return _lanes(builder, first, first, [0] * vector_type.count)


def _load_levels(levels: Any, lanes: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(
            context, builder, levels, arguments[0], arguments[1], ir.VectorType(_BYTE, lanes)
        )
        whole = builder.zext(builder.load(pointer, align=1), ir.VectorType(_INT, lanes))
        return builder.sitofp(whole, ir.VectorType(_FLOAT, lanes))

    return _Floats(lanes)(levels, types.intp), emit


@intrinsic
def load_run(_: Any, levels: Any, index: Any) -> Any:
    """RUN bytes, as floats."""
    return _load_levels(levels, RUN)


@intrinsic
def load_pixel(_: Any, levels: Any, index: Any) -> Any:
    """Four bytes, as floats."""
    return _load_levels(levels, 4)


@intrinsic
def store_run(_: Any, floats: Any, index: Any, run: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, value = arguments
        builder.store(value, _pointer(context, builder, floats, array, at, value.type), align=4)

    return types.void(floats, types.intp, run), emit


@intrinsic
def load_pixels(_: Any, floats: Any, index: Any, stride: Any) -> Any:
    """Four floats from each of ROWS rows."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pixels = _load_rows(context, builder, floats, arguments, ROWS, 4)
        halves = [_lanes(builder, pixels[first], pixels[first + 1], range(8)) for first in (0, 2)]
        return _lanes(builder, halves[0], halves[1], range(16))

    return _Floats(4 * ROWS)(floats, types.intp, types.intp), emit


def _rounded(builder: Any, floats: Any) -> Any:
    """To levels, four in each word."""
    lanes = floats.type.count
    wide = ir.VectorType(_INT, lanes)
    whole = builder.fptosi(builder.fadd(floats, ir.Constant(floats.type, 0.5)), wide)
    for name, bound in (("smax", 0), ("smin", 255)):
        clamp = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(wide, [wide, wide]), f"llvm.{name}.v{lanes}i32"
        )
        whole = builder.call(clamp, [whole, ir.Constant(wide, bound)])
    narrow = builder.trunc(whole, ir.VectorType(_BYTE, lanes))
    return builder.bitcast(narrow, ir.VectorType(_INT, lanes // 4))


@intrinsic
def store_pixel(_: Any, levels: Any, index: Any, pixel: Any) -> Any:
    """Rounds to levels, and writes four bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.extract_element(_rounded(builder, arguments[2]), _INT(0))
        builder.store(
            word, _pointer(context, builder, levels, arguments[0], arguments[1], _INT), align=1
        )

    return types.void(levels, types.intp, pixel), emit


@intrinsic
def store_pixels(_: Any, levels: Any, index: Any, stride: Any, pixels: Any) -> Any:
    """Rounds to levels, and writes four bytes to each of ROWS rows."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, step, value = arguments
        words = _rounded(builder, value)
        for row in range(ROWS):
            pointer = _pointer(context, builder, levels, array, at, _INT)
            builder.store(builder.extract_element(words, _INT(row)), pointer, align=1)
            at = builder.add(at, step)

    return types.void(levels, types.intp, types.intp, pixels), emit


@intrinsic
def load_normalized(_: Any, levels: Any, index: Any, mean: Any, std: Any) -> Any:
    """Every third of 3 * SPAN bytes, by the same float32 operations as `Finish.values`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, centre, spread = arguments
        pointer = _pointer(context, builder, levels, array, at, ir.VectorType(_BYTE, 3 * SPAN))
        pixels = builder.load(pointer, align=1)
        channel = _lanes(builder, pixels, pixels, range(0, 3 * SPAN, 3))
        whole = builder.zext(channel, ir.VectorType(_INT, SPAN))
        floats = builder.sitofp(whole, ir.VectorType(_FLOAT, SPAN))
        shares = builder.fdiv(floats, ir.Constant(floats.type, 255.0))
        centred = builder.fsub(shares, _each(builder, centre, floats.type))
        return builder.fdiv(centred, _each(builder, spread, floats.type))

    return _Floats(SPAN)(levels, types.intp, types.float32, types.float32), emit


@intrinsic
def prefetch(_: Any, levels: Any, index: Any) -> Any:
    """Asks for a byte's cache line. It never faults, wherever that lies."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, levels, arguments[0], arguments[1], _BYTE)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [pointer, _INT(0), _INT(3), _INT(1)])  # To read, to keep, data.

    return types.void(levels, types.intp), emit


@intrinsic
def load_span(_: Any, floats: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (array, at), pointee = arguments, ir.VectorType(_FLOAT, SPAN)
        return builder.load(_pointer(context, builder, floats, array, at, pointee), align=4)

    return _Floats(SPAN)(floats, types.intp), emit


@intrinsic
def load_columns(_: Any, floats: Any, index: Any, stride: Any) -> Any:
    """The columns of a square of SPAN rows, which begin `stride` apart."""
    if (floats.dtype, floats.layout) != (types.float32, "C"):
        raise TypeError("only contiguous float32 can be loaded as vectors")
    result = types.UniTuple(_Floats(SPAN), SPAN)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = _load_rows(context, builder, floats, arguments, SPAN, SPAN)
        half = SPAN // 2
        woven = [lane + second for lane in range(SPAN) for second in (0, SPAN)]
        # Each round of weaving moves one bit of the row's number into the lane's.
        for _round in range(SPAN.bit_length() - 1):
            rows = [
                _lanes(builder, rows[row], rows[row + half], part)
                for row in range(half)
                for part in (woven[:SPAN], woven[SPAN:])
            ]
        return context.make_tuple(builder, result, rows)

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
def subtract(_: Any, first: Any, second: Any) -> Any:
    return _by_lane("fsub", first, second)


@intrinsic
def scale(_: Any, first: Any, second: Any) -> Any:
    return _by_lane("fmul", first, second)
