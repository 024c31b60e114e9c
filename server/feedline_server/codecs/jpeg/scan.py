"""Opens a baseline JPEG's scan, walks it from MCU to MCU, and leaves or follows marks."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numba
import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg import frame as f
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
from feedline_server.codecs.jpeg.huffman import (
    ENDS,
    LEAP_BITS,
    LEAPS,
    TABLE_SIZE,
    symbol_at,
    unstuff,
)
from feedline_server.codecs.jpeg.transform import GROUP, STEPS_SIZE
from feedline_server.codecs.words import peek
from feedline_server.jit.compiled import inlined, lean, signed

# Walks a scan from MCU to MCU, and leaves or follows marks. A place is a bit position and the three
# DC predictors before an MCU, and before any restart that comes first. A mark is a place in 64
# bits: 28 for the position, and 12 for each predictor.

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


_SCRATCH_FILE_BYTES = 2 << 20
# The bits of a scan that one look at a table reads coefficients from.
LOOK_BITS = 11
LOOK_SIZE = 1 << LOOK_BITS
# These are read, and then transformed. They are whole groups, and stay in the first-level cache.
MCUS_AT_ONCE = 2 * GROUP


class Room(NamedTuple):
    """Scratch for files up to a size."""

    # The scan's bits, and the byte of each restart among them.
    bits: Array
    restarts: Array
    frame: Array
    place: Array
    # Of MCUs: left, top, right and bottom.
    box: Array
    tables: Array
    # As blocks.py has them: the tables that read coefficients, and where each block's go.
    looks: Array
    plan: Array
    # Each component's steps of quantization, and the blocks that await their transform.
    steps: Array
    groups: Array

    @classmethod
    def of(cls, size: int) -> Room:
        return cls(
            np.empty(size + MARGIN, np.uint8),
            np.empty(size // 2, np.int64),
            np.empty(f.FRAME_SIZE, np.int64),
            np.empty(4, np.int64),
            np.empty(4, np.int64),
            np.empty((8, TABLE_SIZE), np.uint16),
            np.empty((4, LOOK_SIZE), np.int64),
            np.empty((MCUS_AT_ONCE * MOST_BLOCKS, 4), np.int64),
            np.empty((3, STEPS_SIZE), np.int16),
            np.empty(64 * MCUS_AT_ONCE * MOST_BLOCKS, np.int16),
        )


ROOM = numba.typeof(Room.of(0))


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.room = Room.of(_SCRATCH_FILE_BYTES)


_state = _ThreadState()


def room_for(size: int) -> Room:
    return _state.room if size <= _SCRATCH_FILE_BYTES else Room.of(min(size, f.LARGEST_FILE))


@lean
def find_box(frame: Array, region: Array, box: Array) -> bool:
    """The MCUs that decide a region's pixels, if it lies in the image."""
    for axis in range(2):
        start, end, whole = region[axis], region[axis] + region[2 + axis], frame[f.WIDTH + axis]
        if not 0 <= start < end <= whole:
            return False
        reach = 1 if frame[f.RATIO_X + axis] == 2 else 0  # Of upsampled chroma.
        unit = frame[f.MCU_WIDTH + axis]
        box[axis], box[2 + axis] = (
            max(start - reach, 0) // unit,
            -(-min(end + reach, whole) // unit),
        )
    return True


@lean
def open_scan(data: Array, stop: int, marks: Array, room: Room) -> tuple[int, int]:
    """Puts the bits of the MCUs before `stop` in the room, whose frame must be this file's.

    Gives the number of bits, or -1, and of restarts. `marks` is nothing, or a stride and the marks.
    """
    enough = len(data)
    if len(data) + MARGIN > len(room.bits) or (len(marks) and marks[0] < 1):
        return -1, 0
    if len(marks) and stop // marks[0] + 1 < len(marks):
        enough = position_of(marks[stop // marks[0] + 1]) // 8
    size, count, end = unstuff(data, room.frame[f.SCAN_AT], enough, room.bits, room.restarts)
    is_sound = size > enough or (size >= 0 and data[end + 1] == f.END_OF_IMAGE)
    return 8 * size if is_sound else -1, count
