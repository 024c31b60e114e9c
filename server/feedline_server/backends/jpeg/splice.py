"""Writes a rectangle of MCUs as a JPEG of its own, for a GPU's decoder.

Their bits are copied as they are. Only the first DC of each component in each run is coded again,
as the block before it is now another.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.backends.jpeg import frame as f
from feedline_server.backends.jpeg.bits import END_OF_IMAGE, copy_bits, put, stuff
from feedline_server.backends.jpeg.huffman import CATEGORIES, CODES
from feedline_server.backends.jpeg.opening import find_box, open_scan, room_for
from feedline_server.backends.jpeg.walk import POSITION, Scan, dc_at, past_block, restart, seek
from feedline_server.backends.orientation import Region
from feedline_server.compiled import compiled, lean, signed

_U = np.uint64


class Cut(NamedTuple):
    jpeg: bytes
    # Where the region begins in it, and its own size.
    x: int
    y: int
    width: int
    height: int


def cut(data: bytes, region: Region, marks: Array) -> Cut | None:
    """The MCUs that decide a region's pixels."""
    if (room := room_for(data)) is None or not len(marks):
        return None
    size, x, y, width, height = _cut(np.frombuffer(data, np.uint8), *region, marks, *room)
    return Cut(room.data[2, :size].tobytes(), x, y, width, height) if size > 0 else None


@compiled
def _cut(
    data: Array,
    x: int,
    y: int,
    width: int,
    height: int,
    marks: Array,
    room: Array,
    lists: Array,
    numbers: Array,
    tables: Array,
) -> tuple[int, int, int, int, int]:
    frame, box, declined = numbers[0], numbers[4], (-1, 0, 0, 0, 0)
    if not (f.read_frame(data, frame) and find_box(frame, x, y, width, height, box)):
        return declined
    stop = (box[3] - 1) * frame[f.ACROSS] + box[2]
    end, count = open_scan(data, frame, stop, marks, room[0], lists[0], tables)
    if end < 0:
        return declined
    scan = Scan(data, frame, tables, room[0], end, lists[0][:count])
    size = _splice(scan, marks, box, numbers[1:], room[1], room[2])
    left, top = box[0] * frame[f.MCU_WIDTH], box[1] * frame[f.MCU_HEIGHT]
    right = min(box[2] * frame[f.MCU_WIDTH], frame[f.WIDTH])
    bottom = min(box[3] * frame[f.MCU_HEIGHT], frame[f.HEIGHT])
    return size, x - left, y - top, right - left, bottom - top


@lean
def _splice(scan: Scan, marks: Array, box: Array, places: Array, plain: Array, out: Array) -> int:
    """Gives the length of the JPEG in `out`, or -1. `places` and `plain` are scratch."""
    frame, interval = scan.frame, scan.frame[f.INTERVAL]
    start, end, written = places[0], places[1], places[2]
    written[0], written[1], written[2], written[POSITION] = 0, 0, 0, 0
    for row in range(box[1], box[3]):
        mcu, row_end = row * frame[f.ACROSS] + box[0], row * frame[f.ACROSS] + box[2]
        while mcu < row_end:
            stop = min(row_end, mcu - mcu % interval + interval) if interval else row_end
            if not (
                seek(scan, mcu, marks, start)
                and restart(scan, mcu, start)
                and seek(scan, stop, marks, end)
                and _copy_run(scan, start, end, written, plain)
            ):
                return -1
            mcu = stop
    put(plain, written[POSITION], ~_U(0))
    size = stuff(plain, (written[POSITION] + 7) >> 3, out, _write_header(scan, box, out))
    if size < 0:
        return -1
    out[size], out[size + 1] = 0xFF, END_OF_IMAGE
    return size + 2


@lean
def _copy_run(scan: Scan, start: Array, end: Array, written: Array, plain: Array) -> bool:
    position, at, components = start[POSITION], written[POSITION], scan.frame[f.COMPONENTS]
    if position >= end[POSITION] or (at + end[POSITION] - position) // 8 + 64 > len(plain):
        return False
    for component in range(components):
        block = position
        difference, position = dc_at(scan, component, position)
        if position < 0:
            return False
        at = _put_dc(scan, component, start[component] + difference - written[component], plain, at)
        stop = end[POSITION]
        if component < components - 1:
            stop = block
            for _ in range(scan.frame[f.LUMA_BLOCKS] if component == 0 else 1):
                stop = past_block(scan, component, stop)[1] if stop >= 0 else -1
        if at < 0 or not position <= stop <= end[POSITION]:
            return False
        copy_bits(plain, at, scan.bits, position, stop - position)
        position, at, written[component] = stop, at + stop - position, end[component]
    written[POSITION] = at
    return True


@lean
def _put_dc(scan: Scan, component: int, difference: int, plain: Array, at: int) -> int:
    table, size = scan.tables[scan.frame[f.DC_OF + component]], 0
    while abs(difference) >> size:
        size += 1
    length = signed(table[CODES + 16 + size]) & 31 if size < CATEGORIES else 0
    if not length:
        return -1
    value = (difference - (difference < 0)) & ((1 << size) - 1)
    put(plain, at, _U(signed(table[CODES + size]) << size | value) << _U(64 - length - size))
    return at + length + size


@lean
def _write_header(scan: Scan, box: Array, out: Array) -> int:
    """The file's own segments that bear on its pixels, with the new size and fuller DC tables."""
    data, frame = scan.data, scan.frame
    at, size = 2, _append(out, 0, data, 0, 2)
    while at < frame[f.SCAN_HEADER_AT]:
        marker, end = data[at + 1], at + 2 + f.number_at(data, at + 2)
        if marker in (f.BASELINE, f.EXTENDED, f.HUFFMAN, f.QUANTIZATION, f.JFIF, f.ADOBE):
            body, size = size + 4, _append(out, size, data, at, end)
            if at + 4 == frame[f.FRAME_AT]:
                for axis in range(2):  # The last MCU keeps its true size, which upsampling reads.
                    unit = frame[f.MCU_WIDTH + axis]
                    length = min(box[2 + axis] * unit, frame[f.WIDTH + axis]) - box[axis] * unit
                    out[body + 3 - 2 * axis], out[body + 4 - 2 * axis] = length >> 8, length & 0xFF
                if frame[f.COMPONENTS] == 1:
                    out[body + 7] = 0x11
        at = end
    for component in range(frame[f.COMPONENTS]):
        size = _write_dc_table(scan, frame[f.DC_OF + component], out, size)
    return _append(out, size, data, at, frame[f.SCAN_AT])


@lean
def _write_dc_table(scan: Scan, number: int, out: Array, start: int) -> int:
    at, codes = scan.frame[f.TABLE_AT + number], 0
    for length in range(16):
        codes += signed(scan.data[at + length])
    end = _append(out, start + 5, scan.data, at, at + 16 + codes)
    for category in range(CATEGORIES):
        if scan.tables[number, CODES + 16 + category] & 32:
            out[start + 20] += 1
            out[end], end = category, end + 1
    length = end - start - 2
    out[start], out[start + 1], out[start + 4] = 0xFF, f.HUFFMAN, number
    out[start + 2], out[start + 3] = length >> 8, length & 0xFF
    return end


@lean
def _append(out: Array, size: int, data: Array, start: int, end: int) -> int:
    for offset in range(_U(end - start)):
        out[_U(size) + offset] = data[_U(start) + offset]
    return size + end - start
