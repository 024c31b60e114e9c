"""Walks a scan from MCU to MCU, and leaves or follows marks.

A place is a bit position and the three DC predictors before an MCU, and before any restart that
comes first. A mark is a place in 64 bits: 28 for the position, and 12 for each predictor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg.frame import (
    AC_OF,
    CHROMA_BLOCKS,
    DC_OF,
    INTERVAL,
    LUMA_BLOCKS,
    MOST_BLOCKS,
    TABLE_AT,
    component_of,
)
from feedline_server.codecs.jpeg.huffman import ENDS, LEAP_BITS, LEAPS, symbol_at
from feedline_server.codecs.words import peek
from feedline_server.jit.compiled import inlined, lean, signed

_U = np.uint64
POSITION = 3  # After the predictors.
# Bytes that must follow a scan's bits, as a block is 64 codes of 31 bits at the most.
MARGIN = 256 * MOST_BLOCKS
# The mark of a scan's start, whose place in a list of marks holds their stride.
FIRST_MARK = 0x800800800
PREDICTOR_RANGE = 2048


class Scan(NamedTuple):
    data: Array
    frame: Array
    tables: Array
    bits: Array
    # The number of those bits, and the byte of each restart among them.
    end: int
    restarts: Array


@inlined
def value_of(word: np.uint64, length: int, size: int) -> int:
    """The coefficient of `size` bits after a code of `length`."""
    value = signed(word << _U(length) >> _U(1) >> _U(63 - size))
    return value - (2 * value < 1 << size) * ((1 << size) - 1)


@inlined
def dc_at(scan: Scan, component: int, position: int) -> tuple[int, int]:
    """A block's DC difference and the position after it, which is -1 if there is no such code."""
    number, word = scan.frame[DC_OF + component], peek(scan.bits, position)
    entry = symbol_at(scan.data, scan.frame[TABLE_AT + number], scan.tables[number], word)
    length, size = entry >> 8, entry & 15
    return value_of(word, length, size), position + length + size if entry else -1


@inlined
def _past_ac(scan: Scan, component: int, position: int) -> int:
    """The position after a block's other 63 coefficients, or -1."""
    number = scan.frame[AC_OF + component]
    table, left = scan.tables[number], 63
    while True:
        word = peek(scan.bits, position)
        leap = signed(table[_U(LEAPS) + (word >> _U(64 - LEAP_BITS))])
        while leap >> 6 < left:
            position, left = position + (leap & 63), left - (leap >> 6)
            # By the word before, so that loading the next is not waited for.
            leap = signed(table[_U(LEAPS) + (word << _U(leap & 63) >> _U(64 - LEAP_BITS))])
            word = peek(scan.bits, position)
        if 0 <= (leap >> 6) - ENDS < left:
            return position + (leap & 63)
        # A long code, or a leap that may pass the block's last coefficient.
        entry = symbol_at(scan.data, scan.frame[TABLE_AT + number], table, word)
        run, size = entry >> 4 & 15, entry & 15
        position, left = position + (entry >> 8) + size, left - run - 1
        if size == 0 and run != 15:
            return position if entry else -1
        if left <= 0:
            return position if left == 0 else -1


@inlined
def limit_of(scan: Scan, mcu: int) -> int:
    """The position of the marker that an MCU must end before, even if that one is a stray."""
    number = mcu // scan.frame[INTERVAL] if scan.frame[INTERVAL] else 0
    limit: int = 8 * scan.restarts[number] if number < len(scan.restarts) else scan.end
    return limit


@lean
def restart(scan: Scan, mcu: int, place: Array) -> bool:
    """Passes the restart before an MCU, if it has one. False if the marker is not right there."""
    interval = scan.frame[INTERVAL]
    if not (interval and mcu and mcu % interval == 0):
        return True
    number, byte = mcu // interval - 1, (place[POSITION] + 7) >> 3
    place[0], place[1], place[2], place[POSITION] = 0, 0, 0, 8 * byte
    return number < len(scan.restarts) and bool(scan.restarts[number] == byte)


@lean
def walk(scan: Scan, mcu: int, stop: int, place: Array) -> bool:
    """Moves `place` from one MCU to a later one. False if what lies between is damaged."""
    blocks = scan.frame[LUMA_BLOCKS] + 2 * scan.frame[CHROMA_BLOCKS]
    for each in range(mcu, stop):
        if scan.frame[INTERVAL] and not restart(scan, each, place):
            return False
        position = place[POSITION]
        for block in range(blocks):
            component = component_of(scan.frame, block)
            difference, position = dc_at(scan, component, position)
            position = _past_ac(scan, component, position) if position >= 0 else -1
            place[component] += difference
            if position < 0 or not -PREDICTOR_RANGE <= place[component] < PREDICTOR_RANGE:
                return False
        if position > limit_of(scan, each):
            return False
        place[POSITION] = position
    return True


@inlined
def mark_of(place: Array) -> int:
    mark: int = place[POSITION]
    for component in range(3):
        mark = mark << 12 | (place[component] + PREDICTOR_RANGE)
    return mark


@inlined
def position_of(mark: int) -> int:
    return mark >> 36 & (1 << 28) - 1


@lean
def seek(scan: Scan, mcu: int, marks: Array, place: Array) -> bool:
    """Sets `place` to an MCU's, from the mark before it. `marks` begins with their stride."""
    stride = marks[0]
    number = min(mcu // stride, len(marks) - 1)
    mark = marks[number] if number else FIRST_MARK
    for component in range(3):
        place[component] = (mark >> (24 - 12 * component) & 0xFFF) - PREDICTOR_RANGE
    place[POSITION] = position_of(mark)
    return bool(place[POSITION] <= scan.end) and walk(scan, number * stride, mcu, place)
