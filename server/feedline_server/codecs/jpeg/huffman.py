"""A scan's bits, and the tables that pass over several of its coefficients at a look."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg.frame import AC_OF, COMPONENTS, DC_OF, TABLE_AT
from feedline_server.codecs.words import RUN, copy_until_ff
from feedline_server.jit.compiled import inlined, lean, signed
from feedline_server.jit.native import prefetch

_FIRST_RESTART = 0xD0
# A batch's files do not fit in the caches, and each 0xFF ends the processor's own reading ahead.
_AHEAD = 1536


@lean
def unstuff(
    data: Array, start: int, enough: int, out: Array, restarts: Array
) -> tuple[int, int, int]:
    """Gives the number of bytes, or -1, the number of restarts, and where in `data` it ended.

    That is at a marker, or soon after `enough` bytes. `out` is as long as `data`.
    """
    at, size, count = start, 0, 0
    while size <= enough and at + 2 <= len(data):
        if at + RUN + 2 <= len(data):
            prefetch(data, at + _AHEAD)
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
        elif data[at + 1] == 0xFF and at + 2 < len(data) and data[at + 2]:
            at -= 1  # Any number of 0xFF may come before a marker.
        else:
            return size, count, at
        at += 2
    return (size if size > enough else -1), count, at


_U = np.uint64
# A table is a row of uint16 with these parts:
# From 0: for each value of this many bits, the first code's length << 8 | its symbol.
SINGLE_BITS = 9
LEAP_BITS = 12
# From here, for each width w of bits and each value v of them, at 2**w + v: how many bits the
# codes that end within them take | how many coefficients they cover << 6.
_LEAPS = 1 << SINGLE_BITS
LEAPS = _LEAPS + (1 << LEAP_BITS)
TABLE_SIZE = LEAPS + (1 << LEAP_BITS)
# Added to a leap's coefficients: it ends the block, or it cannot be taken.
ENDS, _STUCK = 512, 256
CATEGORIES = 12
LARGEST_AC = 10


@lean
def build_tables(data: Array, frame: Array, tables: Array, walks: bool) -> bool:
    """Builds those that the scan uses, and tells whether they are sound. Only a walk leaps."""
    built = 0
    for component in range(frame[COMPONENTS]):
        for number in (frame[DC_OF + component], frame[AC_OF + component]):
            if built >> number & 1:
                continue
            built |= 1 << number
            at, table = frame[TABLE_AT + number], tables[number]
            if not build_singles(data, at, table, number < 4):
                return False
            if walks and number >= 4:
                _build_leaps(data, at, table)
    return True


@inlined
def symbol_at(data: Array, at: int, table: Array, word: np.uint64) -> int:
    """The length << 8 | the symbol of the code that `word` begins with, or 0 if there is none."""
    entry = signed(table[word >> _U(64 - SINGLE_BITS)])
    return entry if entry else _long_symbol(data, at, word)


@lean
def _long_symbol(data: Array, at: int, word: np.uint64) -> int:
    code, symbol = 0, at + 16
    for length in range(1, 17):
        count, place = signed(data[at + length - 1]), signed(word >> _U(64 - length)) - code
        if 0 <= place < count:
            return length << 8 | signed(data[symbol + place])
        code, symbol = (code + count) << 1, symbol + count
    return 0


@lean
def build_singles(data: Array, at: int, table: Array, is_dc: bool) -> bool:
    for index in range(1 << SINGLE_BITS):
        table[index] = 0
    code, place = 0, at + 16
    for length in range(1, 17):
        code <<= 1
        for _ in range(data[at + length - 1]):
            symbol = signed(data[place])
            if code + 1 >= 1 << length or (is_dc and symbol >= CATEGORIES):  # No code is all ones.
                return False
            if length <= SINGLE_BITS:
                spare = SINGLE_BITS - length
                for index in range(code << spare, (code + 1) << spare):
                    table[index] = length << 8 | symbol
            code, place = code + 1, place + 1
    return True


@lean
def _build_leaps(data: Array, at: int, table: Array) -> None:
    """Each width's entries are a first code, and a narrower width's entry for the bits left."""
    for width in range(LEAP_BITS + 1):
        index, place = _LEAPS + (1 << width), at + 16
        nothing = _STUCK << 6 if width == LEAP_BITS else 0
        for length in range(1, width + 1):
            for _ in range(data[at + length - 1]):
                run, size = signed(data[place]) >> 4, signed(data[place]) & 15
                left, entry = max(width - length - size, 0), length + size | (run + 1) << 6
                if size > LARGEST_AC:
                    left, entry = 0, nothing
                elif size == 0 and run != 15:
                    left, entry = 0, length | ENDS << 6
                rest, mask = _U(_LEAPS + (1 << left)), _U((1 << left) - 1)
                for value in range(_U(1 << (width - length))):
                    table[_U(index) + value] = entry + table[rest + (value & mask)]
                index, place = index + (1 << (width - length)), place + 1
        for unused in range(index, _LEAPS + (2 << width)):
            table[unused] = nothing
