"""What marking, gathering and decoding all begin with: scratch, a region's MCUs, and the scan."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numba
import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg.bits import unstuff
from feedline_server.codecs.jpeg.blocks import LOOK_SIZE
from feedline_server.codecs.jpeg.huffman import TABLE_SIZE
from feedline_server.codecs.jpeg.walk import MARGIN, position_of
from feedline_server.jit.compiled import lean

_SCRATCH_FILE_BYTES = 2 << 20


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
    # For each component: its AC codes, and then its steps of quantization.
    looks: Array
    block: Array

    @classmethod
    def of(cls, size: int) -> Room:
        return cls(
            np.empty(size + MARGIN, np.uint8),
            np.empty(size // 2, np.int64),
            np.empty(f.FRAME_SIZE, np.int64),
            np.empty(4, np.int64),
            np.empty(4, np.int64),
            np.empty((8, TABLE_SIZE), np.uint16),
            np.empty((3, LOOK_SIZE + 64), np.int32),
            np.empty(64, np.int16),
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
