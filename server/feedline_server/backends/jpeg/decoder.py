"""Decodes a region of a JPEG: it walks or seeks to the blocks, and decodes only those."""

from __future__ import annotations

import threading

import numpy as np

from feedline.fields import Array
from feedline_server.backends.jpeg import frame as f
from feedline_server.backends.jpeg.blocks import LOOK_SIZE, build_looks, read_block
from feedline_server.backends.jpeg.opening import NARROWEST, NO_MARKS, find_box, open_scan, room_for
from feedline_server.backends.jpeg.transform import PIXELS, inverse_dct, to_rgb, upsample
from feedline_server.backends.jpeg.walk import POSITION, Scan, limit_of, restart, seek, walk
from feedline_server.backends.orientation import Region
from feedline_server.compiled import compiled, lean

# A region's MCUs reach at most 16 pixels past each of its sides.
_SLACK = 32
_SCRATCH_BYTES = 16 << 20


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.memory = np.empty(_SCRATCH_BYTES, np.uint8)
        # For each component: its AC codes, and then its steps of quantization.
        self.looks = np.empty((3, LOOK_SIZE + 64), np.int32)
        self.block = np.empty(64, np.int16)


_state = _ThreadState()


def decode_region(data: bytes, region: Region, marks: Array | None) -> tuple[Array, int] | None:
    """The region's rows, as RGB that holds until this thread's next call, and where it begins in
    them. It takes grey, and YCbCr at 4:4:4, 4:2:2 or 4:2:0."""
    if (room := room_for(data)) is None:
        return None
    _, _, width, height = region
    pitch = -(-(width + _SLACK) // PIXELS) * PIXELS
    # The RGB, three planes, and two rows of upsampled chroma. A plane's rows have a margin.
    size = 3 * height * pitch + (3 * (height + _SLACK) + 3) * (pitch + PIXELS)
    state = _state
    memory = state.memory if size <= _SCRATCH_BYTES else np.empty(size, np.uint8)
    file, marks = np.frombuffer(data, np.uint8), NO_MARKS if marks is None else marks
    left = _decode(file, *region, marks, pitch, memory, state.looks, state.block, *room)
    return (np.ndarray((height, pitch, 3), np.uint8, memory), left) if left >= 0 else None


@compiled
def _decode(
    data: Array,
    x: int,
    y: int,
    width: int,
    height: int,
    marks: Array,
    pitch: int,
    memory: Array,
    looks: Array,
    block: Array,
    room: Array,
    lists: Array,
    numbers: Array,
    tables: Array,
) -> int:
    frame, box = numbers[0], numbers[4]
    if not (f.read_frame(data, frame) and find_box(frame, x, y, width, height, box)):
        return -1
    across, down = frame[f.MCU_WIDTH], frame[f.MCU_HEIGHT]
    if frame[f.NOT_YCC] or not down <= across <= 16 or frame[f.WIDTH] < NARROWEST:
        return -1
    stop = (box[3] - 1) * frame[f.ACROSS] + box[2]
    end, count = open_scan(data, frame, stop, marks, room[0], lists[0], tables)
    if end < 0 or not build_looks(data, frame, looks):
        return -1
    scan = Scan(data, frame, tables, room[0], end, lists[0][:count])
    planes, stride = memory[3 * height * pitch :], pitch + PIXELS
    plane = stride * (height + _SLACK)
    if not _fill_planes(scan, box, marks, numbers[1], looks, block, planes, stride, plane):
        return -1
    left, top = x - box[0] * across, y - box[1] * down
    _convert(frame, box, left + width, top, height, planes, stride, plane, memory, pitch)
    return int(left)


@lean
def _fill_planes(
    scan: Scan,
    box: Array,
    marks: Array,
    place: Array,
    looks: Array,
    block: Array,
    planes: Array,
    stride: int,
    plane: int,
) -> bool:
    """Component c's first sample goes at `stride + c * plane`."""
    frame, luma, passed = scan.frame, scan.frame[f.LUMA_BLOCKS], 0
    place[0], place[1], place[2], place[POSITION] = 0, 0, 0, 0
    for index in range(64):
        block[index] = 0
    for row in range(box[3] - box[1]):
        first = (box[1] + row) * frame[f.ACROSS] + box[0]
        if not (
            seek(scan, first, marks, place) if len(marks) else walk(scan, passed, first, place)
        ):
            return False
        passed = first + box[2] - box[0]
        for column in range(box[2] - box[0]):
            if frame[f.INTERVAL] and not restart(scan, first + column, place):
                return False
            for number in range(luma + frame[f.COMPONENTS] - 1):
                component = max(number - luma + 1, 0)
                x, y, look = 8 * column, 8 * row, looks[component]
                if component == 0:
                    x = column * frame[f.MCU_WIDTH] + 8 * (number & 1)
                    y = row * frame[f.MCU_HEIGHT] + 8 * (number >> 1)
                if not read_block(scan, component, look, place, block):
                    return False
                at = component * plane + (1 + y) * stride + x
                if not inverse_dct(block, look[LOOK_SIZE:], planes, at, stride):
                    return False
            if place[POSITION] > limit_of(scan, first + column):
                return False
    return True


@lean
def _convert(
    frame: Array,
    box: Array,
    right: int,
    top: int,
    height: int,
    planes: Array,
    stride: int,
    plane: int,
    out: Array,
    pitch: int,
) -> None:
    is_grey = frame[f.COMPONENTS] == 1
    is_narrow, is_short = frame[f.MCU_WIDTH] > 8, frame[f.MCU_HEIGHT] > 8
    # The chroma that is truly the image's. Past it, its edge is repeated.
    columns = min(8 * box[2], (frame[f.WIDTH] + 1) // 2) - 8 * box[0]
    rows = min(8 * box[3], (frame[f.HEIGHT] + 1) // 2) - 8 * box[1]
    spare = 3 * plane + stride
    for index in range(2 * stride if is_grey else 0):
        planes[spare + index] = 128
    for y in range(top, top + height):
        near = y >> 1 if is_short else y
        far = max(0, min(near + 2 * (y & 1) - 1, rows - 1)) if is_short else near
        for component in range(1, 3 if is_narrow else 0):
            a, b = component * plane + (1 + near) * stride, component * plane + (1 + far) * stride
            planes[a - 1], planes[a + columns] = planes[a], planes[a + columns - 1]
            planes[b - 1], planes[b + columns] = planes[b], planes[b + columns - 1]
            for x in range(0, right, PIXELS):
                to = spare + (component - 1) * stride + x
                upsample(planes, a + (x >> 1), b + (x >> 1), is_short, to)
        luma = (1 + y) * stride
        blue, step = (spare, stride) if is_grey or is_narrow else (luma + plane, plane)
        for x in range(0, right, PIXELS):
            to_rgb(planes, luma + x, blue + x, blue + step + x, out, 3 * ((y - top) * pitch + x))
