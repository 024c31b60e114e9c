"""What marking, cutting and decoding all begin with: scratch, a region's MCUs, and the scan."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.backends.jpeg import frame as f
from feedline_server.backends.jpeg.bits import unstuff
from feedline_server.backends.jpeg.huffman import TABLE_SIZE, build_tables
from feedline_server.backends.jpeg.walk import LARGEST_FILE, MARGIN, position_of
from feedline_server.compiled import lean

# libjpeg upsamples the chroma of a narrower image in another way.
NARROWEST = 5
NO_MARKS = np.frombuffer(b"", np.int64)
_SCRATCH_FILE_BYTES = 2 << 20


class Room(NamedTuple):
    """Scratch for files up to a size. Whatever outgrows its part is declined."""

    # The scan's bits, a cut's bits, and the cut.
    data: Array
    # Restarts, and marks.
    lists: Array
    # The frame, three places, and a box of MCUs: left, top, right and bottom.
    numbers: Array
    tables: Array

    @classmethod
    def of(cls, size: int) -> Room:
        return cls(
            np.empty((3, size + size // 8 + MARGIN), np.uint8),
            np.empty((2, size // 8), np.int64),
            np.empty((5, f.FRAME_SIZE), np.int64),
            np.empty((8, TABLE_SIZE), np.uint16),
        )


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.room = Room.of(_SCRATCH_FILE_BYTES)


_state = _ThreadState()


def room_for(data: bytes) -> Room | None:
    if len(data) <= _SCRATCH_FILE_BYTES:
        return _state.room
    return Room.of(len(data)) if len(data) <= LARGEST_FILE else None


@lean
def find_box(frame: Array, x: int, y: int, width: int, height: int, box: Array) -> bool:
    """The MCUs that decide a region's pixels, if it lies in the image."""
    box[0], box[2] = _span(x, width, frame[f.MCU_WIDTH], frame[f.WIDTH])
    box[1], box[3] = _span(y, height, frame[f.MCU_HEIGHT], frame[f.HEIGHT])
    return bool(0 <= x < x + width <= frame[f.WIDTH] and 0 <= y < y + height <= frame[f.HEIGHT])


@lean
def _span(start: int, length: int, unit: int, whole: int) -> tuple[int, int]:
    reach = 1 if unit > 8 else 0  # Of upsampled chroma.
    first = max(start - reach, 0) // unit
    if first and whole - first * unit < NARROWEST:
        first -= 1
    return first, -(-min(start + length + reach, whole) // unit)


@lean
def open_scan(
    data: Array, frame: Array, stop: int, marks: Array, bits: Array, restarts: Array, tables: Array
) -> tuple[int, int]:
    """Readies the MCUs before `stop`. Gives the number of bits, or -1, and of restarts.

    `marks` is nothing, or a stride and then the marks.
    """
    enough = len(data)
    if len(marks):
        if marks[0] < 1:
            return -1, 0
        if stop // marks[0] + 1 < len(marks):
            enough = position_of(marks[stop // marks[0] + 1]) // 8
    size, count = unstuff(data, frame[f.SCAN_AT], enough, bits, restarts)
    return 8 * size if size >= 0 and build_tables(data, frame, tables) else -1, count
