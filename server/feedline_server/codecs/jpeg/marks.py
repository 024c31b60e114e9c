"""Walks whole JPEGs, which vets them and gives their entries in the seek index."""

from __future__ import annotations

import numpy as np
from numba import types

from feedline.fields import Array, offsets_of
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg.huffman import build_tables
from feedline_server.codecs.jpeg.scan import (
    POSITION,
    ROOM,
    Room,
    Scan,
    mark_of,
    open_scan,
    room_for,
    walk,
)
from feedline_server.jit.background import TABLE, WORDS, kernel
from feedline_server.jit.compiled import lean
from feedline_server.jit.native import bytes_at

# An image's marks take at most this share of its size.
_SHARE = 0.05


def marks_of(addresses: Array, sizes: Array, fewest: int = 0) -> tuple[Array, Array]:
    """All the files' marks, and their offsets.

    A file's are a stride and the mark of every such MCU after the first. It has none unless all is
    sound, nor if it is too small to afford one and `fewest` is 0.
    """
    # Less the stride, and an index's own two numbers.
    most = np.maximum((_SHARE * np.minimum(sizes, f.LARGEST_FILE) / 8).astype(np.int64) - 3, fewest)
    marks, counts = np.empty(most.sum() + len(most) + 1, np.int64), np.empty_like(most)
    files = np.column_stack([addresses, sizes, most])
    mark_each(files, marks, counts, room_for(sizes.max(initial=0)))
    offsets = offsets_of(counts)
    return marks[: offsets[-1]], offsets


@kernel(types.none(TABLE, WORDS, WORDS, ROOM))
def mark_each(files: Array, marks: Array, counts: Array, room: Room) -> None:
    used = 0
    for row in range(len(files)):
        data = bytes_at(files[row, 0], files[row, 1])
        counts[row] = _mark(data, files[row, 2], marks[used:], room)
        used += counts[row]


@lean
def _mark(data: Array, most: int, marks: Array, room: Room) -> int:
    frame, place = room.frame, room.place
    if most < 1 or not f.read_frame(data, frame) or frame[f.IS_PROGRESSIVE]:
        return 0
    if not build_tables(data, frame, room.tables, True):
        return 0
    mcus, interval = frame[f.ACROSS] * frame[f.DOWN], frame[f.INTERVAL]
    end, count = open_scan(data, mcus, marks[:0], room)
    if end < 0 or count != ((mcus - 1) // interval if interval else 0):
        return 0
    scan = Scan(data, frame, room.tables, room.bits, end, room.restarts[:count])
    marks[0] = stride = -(-mcus // most)
    place[0], place[1], place[2], place[POSITION] = 0, 0, 0, 0
    for mcu in range(0, mcus, stride):
        if not walk(scan, mcu, min(mcu + stride, mcus), place):
            return 0
        marks[1 + mcu // stride] = mark_of(place)
    return int(1 + mcus // stride) if end - place[POSITION] < 8 else 0
