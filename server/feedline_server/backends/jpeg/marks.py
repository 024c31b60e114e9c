"""An image's entry in the seek index."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.backends.jpeg import frame as f
from feedline_server.backends.jpeg.opening import NO_MARKS, open_scan, room_for
from feedline_server.backends.jpeg.walk import POSITION, Scan, mark_of, walk
from feedline_server.compiled import compiled

# An image's marks take at most this share of its size.
_SHARE = 0.05


def marks_of(data: bytes) -> Array:
    """A stride and the mark of every such MCU after the first, or nothing unless all is sound."""
    if (room := room_for(data)) is None:
        return NO_MARKS
    count = _mark(np.frombuffer(data, np.uint8), NO_MARKS, *room)
    return np.frombuffer(room.lists[1, :count].tobytes(), np.int64)


@compiled
def _mark(
    data: Array, none: Array, room: Array, lists: Array, numbers: Array, tables: Array
) -> int:
    frame, place, marks = numbers[0], numbers[1], lists[1]
    most = int(_SHARE * len(data) / 8) - 3  # The stride, and an index's own two numbers.
    if most < 1 or not f.read_frame(data, frame):
        return 0
    mcus, interval = frame[f.ACROSS] * frame[f.DOWN], frame[f.INTERVAL]
    end, count = open_scan(data, frame, mcus, none, room[0], lists[0], tables)
    if end < 0 or count != ((mcus - 1) // interval if interval else 0):
        return 0
    scan = Scan(data, frame, tables, room[0], end, lists[0][:count])
    marks[0] = stride = -(-mcus // most)
    place[0], place[1], place[2], place[POSITION] = 0, 0, 0, 0
    for mcu in range(0, mcus, stride):
        if not walk(scan, mcu, min(mcu + stride, mcus), place):
            return 0
        marks[1 + mcu // stride] = mark_of(place)
    return int(1 + mcus // stride) if end - place[POSITION] < 8 else 0
