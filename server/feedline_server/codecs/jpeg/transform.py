"""From coefficients to RGB, in LLVM's portable vectors.

The arithmetic is that of libjpeg's accurate integer transform, its triangle filter and its colour
conversion, rounding included, so the pixels are the same as those of any decoder built on it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from feedline.fields import Array
from feedline_server.codecs.jpeg.frame import ZIGZAG
from feedline_server.codecs.words import pointer_to
from feedline_server.jit.compiled import VECTOR_BYTES, inlined, intrinsic, signed
from feedline_server.jit.shuffles import fours_transposed, shuffled

# Pixels that `to_rgb` converts, and that `upsample` makes.
PIXELS = 32
# The blocks that are transformed at once, which lie side by side, and their coefficients.
GROUP = 4
GROUP_SIZE = 64 * GROUP
# A group is eight vectors, each with eight coefficients of every block in turn. Those are from two
# rows and four columns, in the order that spares the transform most of its shuffles.
_PAIRS = (0, 4), (2, 6), (1, 5), (3, 7)
_HALVES = tuple(zip(*_PAIRS, strict=True))
_ORDER = [8 * y + x for rows in _PAIRS for half in _HALVES for x in half for y in rows]
# Each coefficient's place after its block's first, by its place in the file.
PLACES = np.array([n // 8 * 8 * GROUP + n % 8 for n in map(_ORDER.index, ZIGZAG)], np.uint8)
# What `put_step` writes for a component: three numbers for each coefficient of a group.
STEPS_SIZE = 3 * GROUP_SIZE
# No picture has a coefficient beyond this, once it is multiplied by its step.
_LARGEST = 4096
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

    def __lshift__(self, bits: int) -> _Lanes:
        return self._apply("shl", bits)

    def __or__(self, other: _Lanes) -> _Lanes:
        return self._apply("or_", other)

    def __and__(self, mask: int) -> _Lanes:
        return self._apply("and_", mask)

    def __len__(self) -> int:
        return int(self.value.type.count)

    def lowered(self, bits: int) -> _Lanes:
        """Shifted down as unsigned numbers."""
        return self._apply("lshr", bits)

    def call(self, name: str, other: _Lanes | int) -> _Lanes:
        """One of LLVM's functions of two vectors."""
        kind = self.value.type
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(kind, [kind, kind]),
            f"llvm.{name}.v{kind.count}i{kind.element.width}",
        )
        right = other.value if isinstance(other, _Lanes) else kind(other)
        return _Lanes(self.builder, self.builder.call(function, [self.value, right]))

    def view(self, item: Any) -> _Lanes:
        """The same bytes. Numba runs only on processors that put the lowest first."""
        kind = ir.VectorType(item, len(self) * self.value.type.element.width // item.width)
        return _Lanes(self.builder, self.builder.bitcast(self.value, kind))

    def weighed(self, first: int, second: int) -> _Lanes:
        """The weighted sum of each pair of int16, as int32. x86 has one instruction for it."""
        wide = self.cast("sext", _INT)
        products = wide * _Lanes(self.builder, wide.value.type([first, second] * (len(self) // 2)))
        evens, odds = (products.pick(products, range(n, len(self), 2)) for n in (0, 1))
        return evens + odds

    def cast(self, how: str, item: Any) -> _Lanes:
        kind = ir.VectorType(item, self.value.type.count)
        return _Lanes(self.builder, getattr(self.builder, how)(self.value, kind))

    def pick(self, other: _Lanes, lanes: Iterable[int]) -> _Lanes:
        """`other`'s lanes are numbered after its own."""
        return _Lanes(self.builder, shuffled(self.builder, self.value, other.value, lanes))

    def levels(self) -> _Lanes:
        """Clamped, as bytes."""
        return self.call("smax", 0).call("smin", 255).cast("trunc", _BYTE)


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


def _paired(low: _Lanes, high: _Lanes, shift: int) -> _Lanes:
    """The 16 bits from `shift` on of two vectors of int32, in turn."""
    raised = high << 16 - shift if shift <= 16 else high.lowered(shift - 16)
    first, second = low.lowered(shift).view(_SHORT), raised.view(_SHORT)
    return first.pick(second, (n + n % 2 * len(first) for n in range(len(first))))


def _inverse(pairs: Sequence[_Lanes], bias: int) -> list[_Lanes]:
    """The inverse DCT of eight values, which come as _PAIRS. It has 13 binary places.

    libjpeg factors it as Loeffler does. These weights are its own, multiplied out.
    """
    # These weights are 8192. LLVM would make shifts of them too, but with slow shuffles.
    both = pairs[0].view(_INT)
    first, second = (both << 16 >> 3) + bias, (both & -(1 << 16)) >> 3
    total, difference = first + second, first - second
    wide, narrow = pairs[1].weighed(10703, 4433), pairs[1].weighed(4433, -10704)
    even = [total + wide, difference + narrow, difference - narrow, total - wide]
    odd = [
        pairs[2].weighed(11363, 6437) + pairs[3].weighed(9633, 2260),
        pairs[2].weighed(9633, -11362) + pairs[3].weighed(-2259, -6436),
        pairs[2].weighed(6437, 2261) + pairs[3].weighed(-11362, 9633),
        pairs[2].weighed(2260, 9633) + pairs[3].weighed(-6436, -11363),
    ]
    parts = list(zip(even, odd, strict=True))
    return [e + o for e, o in parts] + [e - o for e, o in reversed(parts)]


def _transposed(rows: Sequence[_Lanes]) -> list[_Lanes]:
    """Four vectors of int32 hold a square for each block."""
    builder, values = rows[0].builder, [each.value for each in rows]
    return [_Lanes(builder, each) for each in fours_transposed(builder, values)]


def _levels_of(coefficients: Sequence[_Lanes]) -> tuple[list[_Lanes], _Lanes]:
    """For each two rows, the blocks' levels. Also a vector that is 0 if all were in range.

    Each pass adds half its range, so that a value is in range just if its top bits are clear.
    """
    bias = (1 << 10) + (1 << 25)
    left, right = (_inverse(coefficients[half::2], bias) for half in (0, 1))
    excess = functools.reduce(_Lanes.__or__, left + right) >> 26
    rows = [(_paired(*both, 11) - (1 << 14)).view(_INT) for both in zip(left, right, strict=True)]
    levels = []
    for four in rows[:4], rows[4:]:
        x = _inverse([each.view(_SHORT) for each in _transposed(four)], (1 << 17) + (1 << 27))
        excess |= functools.reduce(_Lanes.__or__, x) >> 28
        a, b, c, d = (
            _paired(x[n], x[n + 2], 18).call("usub.sat", 512 - 128).call("umin", 255)
            for n in (0, 1, 4, 5)
        )
        first, second = (a | b << 8).view(_INT), (c | d << 8).view(_INT)
        count = len(first)
        for top in 0, 2:
            places = (y + n for y in (top, top + 1) for n in range(0, count, 4))
            levels.append(first.pick(second, (n + half for n in places for half in (0, count))))
    return levels, excess


@inlined
def put_step(steps: Array, index: int, step: int) -> None:
    """With the step go the coefficient's lowest value, and how far above that it may be."""
    below, above = _LARGEST // max(step, 1), (_LARGEST - 1) // max(step, 1)
    for block in range(GROUP):
        at = signed(PLACES[index]) + 8 * block
        steps[at], steps[at + GROUP_SIZE] = step, -below
        steps[at + 2 * GROUP_SIZE] = below + above


@inlined
def start_of(block: int) -> int:
    """The place of a block's first coefficient, in a row of groups."""
    return block // GROUP * GROUP_SIZE + block % GROUP * 8


@intrinsic
def inverse_dct(_: Any, groups: Any, start: Any, steps: Any, out: Any, at: Any, pitch: Any) -> Any:
    """Writes the 8 rows of levels of the group at `start`, which it then clears.

    It gives False for values that no picture has, on which libjpeg's own versions disagree.
    """

    def emit(
        builder: Any, groups: _Memory, start: Any, steps: _Memory, out: _Memory, at: Any, pitch: Any
    ) -> Any:
        zero, count, faults = at.type(0), VECTOR_BYTES // 2, []
        for first in range(0, 8 * GROUP, count):
            coefficients, row = [], at
            for offset in range(first, GROUP_SIZE, 8 * GROUP):
                values = groups.load(start, offset, _SHORT, count)
                groups.store(start, offset, values * 0)
                step, lowest, span = (
                    steps.load(zero, offset + n * GROUP_SIZE, _SHORT, count) for n in range(3)
                )
                faults.append((values - lowest).call("usub.sat", span).view(_INT))
                coefficients.append(values * step)
            levels, excess = _levels_of(coefficients)
            faults.append(excess)
            for both, half in itertools.product(levels, (0, count // 4)):
                out.store(row, first, both.pick(both, range(half, half + count // 4)).view(_BYTE))
                row = builder.add(row, pitch)
        fault = functools.reduce(_Lanes.__or__, faults).value
        flags = builder.icmp_signed("!=", fault, fault.type(0))
        return cgutils.is_null(builder, builder.bitcast(flags, ir.IntType(flags.type.count)))

    arguments = groups, types.intp, steps, out, types.intp, types.intp
    return types.boolean(*arguments), _with_memory(emit)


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


def _part_of(values: _Lanes, factor: int) -> _Lanes:
    """Times a factor with 16 binary places, and rounded."""
    halves = ((values + values).cast("sext", _INT) * factor).lowered(16).cast("trunc", _SHORT)
    return (halves + 1) >> 1


@intrinsic
def to_rgb(_: Any, planes: Any, luma: Any, blue: Any, red: Any, out: Any, at: Any) -> Any:
    def emit(
        builder: Any, planes: _Memory, luma: Any, blue: Any, red: Any, out: _Memory, at: Any
    ) -> None:
        y, cb, cr = (
            planes.load(n, 0, _BYTE, PIXELS).cast("zext", _SHORT) for n in (luma, blue, red)
        )
        cb, cr = cb - 128, cr - 128
        # libjpeg's factors have 16 binary places. Without their whole parts they fit in int16.
        evens, odds = (
            _paired(cb.view(_INT), cr.view(_INT), shift).weighed(-22554, 18734) + (1 << 15)
            for shift in (0, 16)
        )
        r = (y + cr + _part_of(cr, 26345)).levels()
        g = (y - cr + _paired(evens, odds, 16)).levels()
        b = (y + cb + cb + _part_of(cb, -14942)).levels()
        first, second = r.pick(g, range(2 * PIXELS)), b.pick(b, range(2 * PIXELS))
        out.store(at, 0, first.pick(second, (n // 3 + PIXELS * (n % 3) for n in range(3 * PIXELS))))

    return types.void(planes, *[types.intp] * 3, out, types.intp), _with_memory(emit)
