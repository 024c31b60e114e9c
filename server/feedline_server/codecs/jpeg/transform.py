"""From coefficients to RGB, in LLVM's portable vectors.

The arithmetic is that of libjpeg's accurate integer transform, its triangle filter and its colour
conversion, rounding included, so the pixels are the same as those of any decoder built on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from feedline_server.codecs.words import pointer_to
from feedline_server.jit.compiled import intrinsic

# Pixels that `to_rgb` converts, and that `upsample` makes.
PIXELS = 32
_BYTE, _SHORT, _INT = ir.IntType(8), ir.IntType(16), ir.IntType(32)


@dataclass(frozen=True)
class _Lanes:
    """A vector of whole numbers, with the operators that emit its instructions."""

    builder: Any
    value: Any

    def _apply(self, name: str, other: _Lanes | int) -> _Lanes:
        right = other.value if isinstance(other, _Lanes) else self.value.type(other)
        return _Lanes(self.builder, getattr(self.builder, name)(self.value, right))

    def __add__(self, other: _Lanes | int) -> _Lanes:
        return self._apply("add", other)

    def __sub__(self, other: _Lanes | int) -> _Lanes:
        return self._apply("sub", other)

    def __mul__(self, other: _Lanes | int) -> _Lanes:
        return self._apply("mul", other)

    def __rshift__(self, bits: int) -> _Lanes:
        return self._apply("ashr", bits)

    def __or__(self, other: _Lanes) -> _Lanes:
        return self._apply("or_", other)

    def cast(self, how: str, item: Any) -> _Lanes:
        kind = ir.VectorType(item, self.value.type.count)
        return _Lanes(self.builder, getattr(self.builder, how)(self.value, kind))

    def pick(self, other: _Lanes, lanes: Iterable[int]) -> _Lanes:
        """`other`'s lanes are numbered after its own."""
        chosen = list(lanes)
        mask = ir.Constant(ir.VectorType(_INT, len(chosen)), chosen)
        return _Lanes(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def levels(self) -> _Lanes:
        """Clamped, as bytes."""
        value = self.value
        for comparison, bound in ((">", 0), ("<", 255)):
            within = self.builder.icmp_signed(comparison, value, value.type(bound))
            value = self.builder.select(within, value, value.type(bound))
        return _Lanes(self.builder, value).cast("trunc", _BYTE)


@dataclass(frozen=True)
class _Memory:
    context: Any
    builder: Any
    kind: Any
    array: Any

    def load(self, at: Any, offset: int, item: Any, count: int) -> _Lanes:
        pointer = self._pointer(at, offset, ir.VectorType(item, count))
        return _Lanes(self.builder, self.builder.load(pointer, align=1))

    def store(self, at: Any, offset: int, lanes: _Lanes) -> None:
        self.builder.store(lanes.value, self._pointer(at, offset, lanes.value.type), align=1)

    def _pointer(self, at: Any, offset: int, vector: Any) -> Any:
        index = self.builder.add(at, at.type(offset))
        return pointer_to(
            self.context, self.builder, self.kind, self.array, index, vector, vector.count
        )


def _with_memory(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `emit` the builder, and the arguments with each array as _Memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = [
            _Memory(context, builder, kind, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        return emit(builder, *given)

    return generate


def _inverse(x: Sequence[_Lanes], shift: int) -> list[_Lanes]:
    """Loeffler's inverse DCT across the eight vectors. The constants have 13 binary places."""
    turned = (x[2] + x[6]) * 4433
    wide, narrow = turned + x[2] * 6270, turned - x[6] * 15137
    total, difference = (each * 8192 + (1 << shift - 1) for each in (x[0] + x[4], x[0] - x[4]))
    even = [total + wide, difference + narrow, difference - narrow, total - wide]
    common = (x[7] + x[3] + x[5] + x[1]) * 9633
    outer, inner = (x[7] + x[1]) * -7373, (x[5] + x[3]) * -20995
    third, first = common - (x[7] + x[3]) * 16069, common - (x[5] + x[1]) * 3196
    odd = [
        x[1] * 12299 + outer + first,
        x[3] * 25172 + inner + third,
        x[5] * 16819 + inner + first,
        x[7] * 2446 + outer + third,
    ]
    pairs = list(zip(even, odd, strict=True))
    return [(e + o) >> shift for e, o in pairs] + [(e - o) >> shift for e, o in reversed(pairs)]


def _transposed(rows: Sequence[_Lanes]) -> list[_Lanes]:
    """Swaps each bit of the row's number with that of the lane's, in turn."""
    rows = list(rows)
    for bit in (1, 2, 4):
        for low in (number for number in range(8) if not number & bit):
            a, b = rows[low], rows[low + bit]
            rows[low] = a.pick(b, (8 + n - bit if n & bit else n for n in range(8)))
            rows[low + bit] = a.pick(b, (8 + n if n & bit else n + bit for n in range(8)))
    return rows


def _excess(rows: Sequence[_Lanes], bits: int) -> _Lanes:
    """Zero where every row is from -2**bits up to 2**bits."""
    return functools.reduce(_Lanes.__or__, (row + (1 << bits) for row in rows)) >> bits + 1


@intrinsic
def inverse_dct(_: Any, block: Any, steps: Any, out: Any, at: Any, pitch: Any) -> Any:
    """Writes the 8 by 8 levels of a block of int16, which it then clears. `steps` are int32.

    It gives False for values that no picture has, on which libjpeg's own versions disagree.
    """

    def emit(
        builder: Any, block: _Memory, steps: _Memory, out: _Memory, at: Any, pitch: Any
    ) -> Any:
        zero, rows = at.type(0), []
        for first in range(0, 64, 8):
            row = block.load(zero, first, _SHORT, 8)
            block.store(zero, first, row * 0)
            rows.append(row.cast("sext", _INT) * steps.load(zero, first, _INT, 8))
        halfway = _inverse(rows, 11)
        whole = _inverse(_transposed(halfway), 18)
        for row in _transposed(whole):
            out.store(at, 0, (row + 128).levels())
            at = builder.add(at, pitch)
        excess = (_excess(rows, 12) | _excess(halfway, 14) | _excess(whole, 9)).value
        flags = builder.bitcast(builder.icmp_signed("!=", excess, excess.type(0)), _BYTE)
        return cgutils.is_null(builder, flags)

    return types.boolean(block, steps, out, types.intp, types.intp), _with_memory(emit)


@intrinsic
def upsample(_: Any, planes: Any, near: Any, far: Any, is_halved: Any, to: Any) -> Any:
    """Doubles chroma across. It blends in the row `far`, which is `near` unless the chroma is also
    halved downwards. It reads one sample before and one after."""

    def emit(builder: Any, planes: _Memory, near: Any, far: Any, is_halved: Any, to: Any) -> None:
        half = PIXELS // 2

        def blended(offset: int) -> _Lanes:
            a, b = (planes.load(at, offset, _BYTE, half).cast("zext", _SHORT) for at in (near, far))
            return a * 3 + b

        def rounded(total: _Lanes, in_two: int, in_one: int) -> _Lanes:
            kind = total.value.type
            return (
                total + _Lanes(builder, builder.select(is_halved, kind(in_two), kind(in_one)))
            ) >> 4

        own = blended(0) * 3
        left, right = rounded(own + blended(-1), 8, 4), rounded(own + blended(1), 7, 8)
        both = left.pick(right, (n // 2 + half * (n % 2) for n in range(PIXELS)))
        planes.store(to, 0, both.cast("trunc", _BYTE))

    arguments = (planes, types.intp, types.intp, types.boolean, types.intp)
    return types.void(*arguments), _with_memory(emit)


@intrinsic
def to_rgb(_: Any, planes: Any, luma: Any, blue: Any, red: Any, out: Any, at: Any) -> Any:
    def emit(
        builder: Any, planes: _Memory, luma: Any, blue: Any, red: Any, out: _Memory, at: Any
    ) -> None:
        y = planes.load(luma, 0, _BYTE, PIXELS).cast("zext", _SHORT)
        cb, cr = (planes.load(n, 0, _BYTE, PIXELS).cast("zext", _INT) - 128 for n in (blue, red))
        r, g, b = (
            (y + ((change + (1 << 15)) >> 16).cast("trunc", _SHORT)).levels()
            for change in (cr * 91881, cb * -22554 - cr * 46802, cb * 116130)
        )
        first, second = r.pick(g, range(2 * PIXELS)), b.pick(b, range(2 * PIXELS))
        out.store(at, 0, first.pick(second, (n // 3 + PIXELS * (n % 3) for n in range(3 * PIXELS))))

    return types.void(planes, *[types.intp] * 3, out, types.intp), _with_memory(emit)
