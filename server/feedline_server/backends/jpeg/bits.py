"""A scan's bits, without the zero that a file has after each 0xFF."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.backends.jpeg.words import RUN, copy_until_ff, load, store
from feedline_server.compiled import inlined, lean

_U = np.uint64
_FIRST_RESTART, END_OF_IMAGE = 0xD0, 0xD9


@inlined
def peek(data: Array, position: int) -> np.uint64:
    """At least 57 bits from a bit position on, the first highest."""
    word: np.uint64 = load(data, position >> 3)
    return word << _U(position & 7)


@inlined
def put(out: Array, position: int, word: np.uint64) -> None:
    """Writes the highest 57 bits or more, and keeps those before the position."""
    used = _U(position & 7)
    kept = _U(out[_U(position >> 3)]) & (_U(0xFF00) >> used) & _U(0xFF)
    store(out, position >> 3, kept << _U(56) | word >> used)


@inlined
def copy_bits(out: Array, at: int, data: Array, position: int, count: int) -> None:
    """Touches up to 8 bytes past the end of both."""
    put(out, at, peek(data, position))
    for done in range(56 - (at & 7), count, 56):
        store(out, (at + done) >> 3, peek(data, position + done))


@lean
def unstuff(data: Array, start: int, enough: int, out: Array, restarts: Array) -> tuple[int, int]:
    """Gives the number of bytes, or -1, and of restarts, whose places go in `restarts`.

    It ends at the image's end, or soon after `enough` bytes. `out` is as long as `data`.
    """
    at, size, count = start, 0, 0
    while size <= enough and at + 2 <= len(data):
        if at + RUN + 2 <= len(data):
            plain = copy_until_ff(out, size, data, at)
            if plain == RUN:
                at, size = at + RUN, size + RUN
                continue
            at, size = at + plain, size + plain
        elif data[at] != 0xFF:
            out[size] = data[at]
            at, size = at + 1, size + 1
            continue
        if data[at + 1] == 0:
            out[size] = 0xFF
            size += 1
        elif data[at + 1] == _FIRST_RESTART + count % 8 and count < len(restarts):
            restarts[count] = size
            count += 1
        else:
            return (size if data[at + 1] == END_OF_IMAGE else -1), count
        at += 2
    return (size if size > enough else -1), count


@lean
def stuff(data: Array, size: int, out: Array, start: int) -> int:
    """Gives the end of what it wrote, or -1 if that and two more bytes do not fit.

    `data` has RUN bytes to spare.
    """
    at, end = 0, start
    while at < size:
        if end + RUN + 4 > len(out):
            return -1
        plain = copy_until_ff(out, end, data, at)
        if plain == RUN and at + RUN <= size:
            at, end = at + RUN, end + RUN
        elif at + plain < size:
            out[end + plain + 1] = 0
            at, end = at + plain + 1, end + plain + 2
        else:
            return end + size - at
    return end
