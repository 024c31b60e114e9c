"""Undoes the filter of one line of a PNG, in place."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from feedline.fields import Array
from feedline_server.codecs.words import pointer_to
from feedline_server.jit.compiled import inlined, intrinsic, lean, signed

_U = np.uintp
_SUB, _UP, _AVERAGE, _PAETH = range(1, 5)
_BYTE = ir.IntType(8)
_PIXEL, _LANES = ir.VectorType(_BYTE, 4), ir.VectorType(ir.IntType(16), 4)


@lean
def unfilter(kind: int, line: Array, above: Array, step: int) -> bool:
    """`step` is the bytes of a pixel, or 1 if it has less. False if there is no such filter."""
    if kind == _UP:
        for x in range(len(line)):
            line[x] += above[x]
    elif kind == _SUB:
        for x in range(len(line) - step):
            line[_U(x + step)] += line[x]
    elif kind == _AVERAGE:
        for x in range(step):
            line[x] += above[x] >> 1
        for x in range(len(line) - step):
            line[_U(x + step)] += (signed(line[x]) + signed(above[_U(x + step)])) >> 1
    elif kind == _PAETH:
        # The last pixel is left out, as a load of four bytes would pass the line's end.
        pixels = len(line) // step - 1 if step >= 3 else 0
        if step == 3:
            _paeth_of_colours(line, above, pixels, 3)
        elif step == 4:
            _paeth_of_colours(line, above, pixels, 4)
        for x in range(0 if pixels else step):
            line[x] += above[x]
        for x in range(max(pixels - 1, 0) * step, len(line) - step):
            left, up, corner = line[_U(x)], above[_U(x + step)], above[_U(x)]
            line[_U(x + step)] += _paeth(signed(left), signed(up), signed(corner))
    return kind <= _PAETH


@inlined
def _paeth(left: int, up: int, corner: int) -> int:
    """Whichever is nearest to `left + up - corner`, by masks, as branches would be mispredicted."""
    from_left, from_up = abs(up - corner), abs(left - corner)
    from_corner = abs(left + up - 2 * corner)
    other = up ^ (up ^ corner) & (from_corner - from_up) >> 63
    return left ^ (left ^ other) & ((from_up - from_left) | (from_corner - from_left)) >> 63


@intrinsic
def _paeth_of_colours(_: Any, line: Any, above: Any, pixels: Any, step: Any) -> Any:
    """The same for a line's first pixels, with a lane for each channel. `step` is a literal."""
    if not isinstance(step, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def load(kind: Any, array: Any, at: Any) -> Any:
            pointer = pointer_to(context, builder, kind, array, at, _PIXEL, 4)
            return builder.zext(builder.load(pointer, align=1), _LANES)

        def choose(a: Any, b: Any, if_at_most: Any, otherwise: Any) -> Any:
            return builder.select(builder.icmp_signed("<=", a, b), if_at_most, otherwise)

        size = step.literal_value
        lefts, corners = (cgutils.alloca_once_value(builder, _LANES(0)) for _side in range(2))
        with cgutils.for_range(builder, arguments[2]) as loop:
            at = builder.mul(loop.index, loop.index.type(size))
            left, corner = builder.load(lefts), builder.load(corners)
            up = load(above, arguments[1], at)
            # Comparing both neighbours with one threshold shortens the wait for the left pixel.
            threshold = builder.sub(builder.sub(builder.mul(corner, _LANES(3)), up), left)
            low, high = choose(left, up, left, up), choose(left, up, up, left)
            guess = choose(threshold, low, high, choose(high, threshold, low, corner))
            made = builder.and_(builder.add(guess, load(line, arguments[0], at)), _LANES(255))
            builder.store(made, lefts)
            builder.store(up, corners)
            kept = ir.Constant(ir.VectorType(ir.IntType(32), size), list(range(size)))
            made = builder.trunc(
                builder.shuffle_vector(made, made, kept), ir.VectorType(_BYTE, size)
            )
            target = pointer_to(context, builder, line, arguments[0], at, made.type, size)
            builder.store(made, target, align=1)

    return types.void(line, above, types.intp, step), emit
