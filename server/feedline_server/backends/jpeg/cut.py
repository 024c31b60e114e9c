"""What the rest of Feedline calls: mark an image, and cut a region out of it."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.backends.jpeg import frame as f
from feedline_server.backends.jpeg.bits import unstuff
from feedline_server.backends.jpeg.huffman import TABLE_SIZE, build_tables
from feedline_server.backends.jpeg.splice import HEADER_GROWTH, splice
from feedline_server.backends.jpeg.walk import (
    LARGEST_FILE,
    MARGIN,
    POSITION,
    Scan,
    leave_marks,
    position_of,
)
from feedline_server.backends.orientation import Region
from feedline_server.compiled import compiled, lean

# An image's marks take at most this share of its size.
_MARKS_SHARE = 0.05
# Of marks that are made on the way, for an image with none.
_STRIDE = 2
# libjpeg upsamples the chroma of a narrower image in another way.
_NARROWEST = 5
_SCRATCH_FILE_BYTES = 2 << 20
NO_MARKS = np.frombuffer(b"", np.int64)


class Cut(NamedTuple):
    # It holds until this thread's next cut.
    jpeg: Array
    # Where the region begins in it, and its own size.
    x: int
    y: int
    width: int
    height: int


class _Room(NamedTuple):
    """Scratch for files up to a size. Whatever outgrows its part is declined."""

    # The scan's bits, the cut's bits, and the cut.
    data: Array
    # Restarts, and marks.
    lists: Array
    # The frame, three places, and the box of MCUs.
    numbers: Array
    tables: Array

    @classmethod
    def of(cls, size: int) -> _Room:
        return cls(
            np.empty((3, size + size // 8 + MARGIN + HEADER_GROWTH), np.uint8),
            np.empty((2, size // 8), np.int64),
            np.empty((5, f.FRAME_SIZE), np.int64),
            np.empty((8, TABLE_SIZE), np.uint16),
        )


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.room = _Room.of(_SCRATCH_FILE_BYTES)


_state = _ThreadState()


def _room(data: bytes) -> _Room:
    return _state.room if len(data) <= _SCRATCH_FILE_BYTES else _Room.of(len(data))


def is_baseline(data: bytes) -> bool:
    """Whether its header is of the kind that can be cut."""
    return _read_frame(np.frombuffer(data, np.uint8), _state.room.numbers[0])


def marks_of(data: bytes) -> Array:
    """The stride and then the marks, or nothing unless the whole scan is sound."""
    if len(data) > LARGEST_FILE:
        return NO_MARKS
    room = _room(data)
    count = _mark(np.frombuffer(data, np.uint8), *room)
    return np.frombuffer(room.lists[1, :count].tobytes(), np.int64)


def cut(data: bytes, region: Region, marks: Array | None = None) -> Cut | None:
    """The MCUs that decide a region's pixels, as a JPEG. With no marks, it walks up to them."""
    if len(data) > LARGEST_FILE:
        return None
    room, marks = _room(data), NO_MARKS if marks is None else marks
    size, x, y, width, height = _cut(np.frombuffer(data, np.uint8), *region, marks, *room)
    return Cut(room.data[2, :size], x, y, width, height) if size > 0 else None


@compiled
def _read_frame(data: Array, frame: Array) -> bool:
    return f.read_frame(data, frame)


@compiled
def _mark(data: Array, room: Array, lists: Array, numbers: Array, tables: Array) -> int:
    frame, place, marks = numbers[0], numbers[1], lists[1]
    most = int(_MARKS_SHARE * len(data) / 8) - 3  # The stride, and an index's own two numbers.
    if most < 1 or not f.read_frame(data, frame):
        return 0
    size, count = unstuff(data, frame[f.SCAN_AT], len(data), room[0], lists[0])
    if size < 0 or not build_tables(data, frame, tables):
        return 0
    scan = Scan(data, frame, tables, room[0], 8 * size, lists[0][:count])
    mcus, interval = frame[f.ACROSS] * frame[f.DOWN], frame[f.INTERVAL]
    marks[0] = stride = -(-mcus // most)
    if not leave_marks(scan, mcus, stride, marks[1:], place):
        return 0
    is_all = scan.end - place[POSITION] < 8 and count == ((mcus - 1) // interval if interval else 0)
    return int(1 + mcus // stride) if is_all else 0


@compiled
def _cut(
    data: Array,
    x: int,
    y: int,
    width: int,
    height: int,
    given: Array,
    room: Array,
    lists: Array,
    numbers: Array,
    tables: Array,
) -> tuple[int, int, int, int, int]:
    frame, box, declined = numbers[0], numbers[4], (-1, 0, 0, 0, 0)
    if not f.read_frame(data, frame):
        return declined
    if not (0 <= x < x + width <= frame[f.WIDTH] and 0 <= y < y + height <= frame[f.HEIGHT]):
        return declined
    box[0], box[2] = _span(x, width, frame[f.MCU_WIDTH], frame[f.WIDTH])
    box[1], box[3] = _span(y, height, frame[f.MCU_HEIGHT], frame[f.HEIGHT])
    stop = (box[3] - 1) * frame[f.ACROSS] + box[2]
    stride = given[0] if len(given) else _STRIDE
    if stride < 1 or stop // stride > lists.shape[1] or 0 < len(given) <= stop // stride:
        return declined
    marks = lists[1][: stop // stride]
    enough = position_of(given[len(marks) + 1]) // 8 if len(marks) + 1 < len(given) else len(data)
    size, count = unstuff(data, frame[f.SCAN_AT], enough, room[0], lists[0])
    if size < 0 or not build_tables(data, frame, tables):
        return declined
    scan = Scan(data, frame, tables, room[0], 8 * size, lists[0][:count])
    if len(given):
        for number in range(len(marks)):
            marks[number] = given[number + 1]
    elif not leave_marks(scan, stop, stride, marks, numbers[1]):
        return declined
    size = splice(scan, stride, marks, box, numbers[1:], room[1], room[2])
    left, top = box[0] * frame[f.MCU_WIDTH], box[1] * frame[f.MCU_HEIGHT]
    right = min(box[2] * frame[f.MCU_WIDTH], frame[f.WIDTH])
    bottom = min(box[3] * frame[f.MCU_HEIGHT], frame[f.HEIGHT])
    return size, x - left, y - top, right - left, bottom - top


@lean
def _span(start: int, length: int, unit: int, whole: int) -> tuple[int, int]:
    """The MCUs along an axis that decide those pixels. Upsampled chroma reaches one further."""
    reach = 1 if unit > 8 else 0
    first = max(start - reach, 0) // unit
    if first and whole - first * unit < _NARROWEST:
        first -= 1
    return first, -(-min(start + length + reach, whole) // unit)
