"""Decodes a region of a JPEG: it walks or seeks to the blocks, and decodes only those."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg import progressive
from feedline_server.codecs.jpeg.blocks import build_looks, plan_blocks, put_steps, read_blocks
from feedline_server.codecs.jpeg.huffman import build_tables
from feedline_server.codecs.jpeg.scan import (
    MCUS_AT_ONCE,
    POSITION,
    Room,
    Scan,
    find_box,
    limit_of,
    open_scan,
    restart,
    seek,
    walk,
)
from feedline_server.codecs.jpeg.transform import (
    GROUP,
    PIXELS,
    inverse_dct,
    to_rgb,
    upsample,
)
from feedline_server.jit.compiled import inlined, lean

_U = np.uintp
# A region's MCUs reach at most 32 pixels past each of its sides.
_SLACK = 64


class _Planes(NamedTuple):
    """A spare row, the three components, and two rows for upsampled chroma. Rows have a margin."""

    samples: Array
    stride: int
    # Of luma. A later row of the box takes the place of the one that many before it.
    rows: int
    # The bytes of each component.
    size: int


def memory_for(regions: Array) -> Array:
    """The bytes that suffice to decode each region."""
    pitch, height = regions[:, 2] + _SLACK + 2 * PIXELS, regions[:, 3]
    sizes: Array = 3 * pitch * (2 * height + _SLACK + 1)
    return sizes


def memory_for_scans(regions: Array, widths: Array) -> Array:
    """What a progressive file takes as well: its coefficients, and a mask for each block."""
    above = (widths + _SLACK) * (regions[:, 1] + regions[:, 3] + _SLACK)
    grouped = regions[:, 2] + _SLACK + (GROUP - 1) * _SLACK // 2
    sizes: Array = 6 * grouped * (regions[:, 3] + _SLACK) + 3 * above // 8 + 256
    return sizes


@lean
def decode_baseline(
    data: Array, marks: Array, region: Array, memory: Array, room: Room
) -> tuple[int, int]:
    """Puts RGB in `memory`. Gives the place of the region's corner there, and the bytes to a row.

    The place is -1 if the file is damaged, or not of the kind that `read_frame` takes.
    """
    if not (f.read_frame(data, room.frame) and find_box(room.frame, region, room.box)):
        return -1, 0
    # Each row of MCUs is converted while it is in the caches, but for a row that blends the next.
    planes = _lay_out(room, region, memory, min(2, room.box[3] - room.box[1]))
    if room.frame[f.IS_PROGRESSIVE] or not len(planes.samples):
        return -1, 0
    if not _decode_rows(data, marks, region, room, planes, memory):
        return -1, 0
    return _corner_and_pitch(room, region, planes)


@lean
def decode_progressive(data: Array, region: Array, memory: Array, room: Room) -> tuple[int, int]:
    """As `decode_baseline`."""
    if not (f.read_frame(data, room.frame) and find_box(room.frame, region, room.box)):
        return -1, 0
    planes = _lay_out(room, region, memory, room.box[3] - room.box[1])
    if not (room.frame[f.IS_PROGRESSIVE] and len(planes.samples)):
        return -1, 0
    if not progressive.fill_planes(data, room, planes.samples, planes.stride, planes.size):
        return -1, 0
    _convert(room.frame, room.box, region, planes, 0, planes.rows, memory)
    return _corner_and_pitch(room, region, planes)


@lean
def _lay_out(room: Room, region: Array, memory: Array, mcu_rows: int) -> _Planes:
    """They follow the RGB. They have no samples if the memory is too small."""
    frame, box = room.frame, room.box
    pitch = -(-(box[2] - box[0]) * frame[f.MCU_WIDTH] // PIXELS) * PIXELS
    start, stride, rows = 3 * region[3] * pitch, pitch + PIXELS, mcu_rows * frame[f.MCU_HEIGHT]
    fits = start + 3 * (rows + 1) * stride <= len(memory)
    return _Planes(memory[start if fits else len(memory) :], stride, rows, rows * stride)


@inlined
def _corner_and_pitch(room: Room, region: Array, planes: _Planes) -> tuple[int, int]:
    return 3 * (region[0] - room.box[0] * room.frame[f.MCU_WIDTH]), 3 * (planes.stride - PIXELS)


@lean
def _decode_rows(
    data: Array, marks: Array, region: Array, room: Room, planes: _Planes, out: Array
) -> bool:
    frame, box, place, passed = room.frame, room.box, room.place, 0
    end, count = open_scan(data, (box[3] - 1) * frame[f.ACROSS] + box[2], marks, room)
    columns, walks = box[2] - box[0], box[1] > 0 or box[2] - box[0] < frame[f.ACROSS]
    if end < 0 or not build_tables(data, frame, room.tables, walks):
        return False
    build_looks(data, frame, room.looks)
    for component in range(frame[f.COMPONENTS]):
        put_steps(data, frame, component, room.steps[component])
    scan = Scan(data, frame, room.tables, room.bits, end, room.restarts[:count])
    plan_blocks(frame, room.plan, room.groups)
    place[0], place[1], place[2], place[POSITION] = 0, 0, 0, 0
    for row in range(box[3] - box[1]):
        first = (box[1] + row) * frame[f.ACROSS] + box[0]
        if walks and not (
            seek(scan, first, marks, place) if len(marks) else walk(scan, passed, first, place)
        ):
            return False
        passed = first + columns
        for column in range(0, columns, MCUS_AT_ONCE):
            count = min(MCUS_AT_ONCE, columns - column)
            if not _read_mcus(scan, room, first + column, count):
                return False
            if not _transform(room, column, row % 2, count, planes):
                return False
        top, is_last = row * frame[f.MCU_HEIGHT], row == box[3] - box[1] - 1
        _convert(frame, box, region, planes, top - 1, top + frame[f.MCU_HEIGHT] - 1 + is_last, out)
    return True


@inlined
def _read_mcus(scan: Scan, room: Room, first: int, count: int) -> bool:
    blocks, done = scan.frame[f.LUMA_BLOCKS] + 2 * scan.frame[f.CHROMA_BLOCKS], 0
    interval = scan.frame[f.INTERVAL]
    while done < count:
        mcu = first + done
        if interval and not restart(scan, mcu, room.place):
            return False
        stop = min(done + interval - mcu % interval, count) if interval else count
        plan = room.plan[done * blocks : stop * blocks]
        if not read_blocks(scan, room.looks, plan, limit_of(scan, mcu), room.place, room.groups):
            return False
        done = stop
    return True


@inlined
def _transform(room: Room, column: int, row: int, count: int, planes: _Planes) -> bool:
    """Of `count` MCUs, from this column and row of the planes on."""
    start, is_sound, stride = 0, True, planes.stride
    for component in range(room.frame[f.COMPONENTS]):
        (across, down), steps = f.blocks_in_mcu(room.frame, component), room.steps[component]
        for y in range(row * down, (row + 1) * down):
            corner = component * planes.size + (1 + 8 * y) * stride + 8 * across * column
            for x in range(0, count * across, GROUP):
                is_sound &= inverse_dct(
                    room.groups, start + 64 * x, steps, planes.samples, corner + 8 * x, stride
                )
            start += 64 * MCUS_AT_ONCE * across
    return is_sound


@lean
def _convert(
    frame: Array, box: Array, region: Array, held: _Planes, first: int, stop: int, out: Array
) -> None:
    """Makes those of these rows of the box that are in the region.

    As libjpeg does, it blends chroma that is halved, and repeats any that is sparser.
    """
    planes, stride, plane = held.samples, held.stride, held.size
    left, top = region[0] - box[0] * frame[f.MCU_WIDTH], region[1] - box[1] * frame[f.MCU_HEIGHT]
    right, height, pitch = left + region[2], region[3], stride - PIXELS
    ratio_x, ratio_y, is_grey = frame[f.RATIO_X], frame[f.RATIO_Y], frame[f.COMPONENTS] == 1
    blends, is_sparse = ratio_x <= 2 and ratio_y <= 2, ratio_x * ratio_y > 1
    columns, rows = _true_chroma(frame, box, 0), _true_chroma(frame, box, 1)
    spare = 3 * plane + stride
    for index in range(2 * stride if is_grey else 0):
        planes[_U(spare + index)] = 128
    for y in range(max(first, top), min(stop, top + height)):
        near = y // ratio_y
        far = max(0, min(near + 2 * (y & 1) - 1, rows - 1)) if ratio_y == 2 else near
        near, far = near % (held.rows // ratio_y), far % (held.rows // ratio_y)
        for component in range(1, 3 if is_sparse else 0):
            a, b = component * plane + (1 + near) * stride, component * plane + (1 + far) * stride
            to = spare + (component - 1) * stride
            if not blends:
                _repeat(planes, a, to, ratio_x, right)
            elif ratio_x == 1:
                _blend_rows(planes[a:], planes[b:], 1 + (y & 1), planes[to : to + right])
            else:
                planes[a - 1], planes[a + columns] = planes[a], planes[a + columns - 1]
                planes[b - 1], planes[b + columns] = planes[b], planes[b + columns - 1]
                for x in range(0, right, PIXELS):
                    upsample(planes, a + (x >> 1), b + (x >> 1), ratio_y == 2, to + x)
        luma, line = (1 + y % held.rows) * stride, 3 * (y - top) * pitch
        blue, step = (spare, stride) if is_grey or is_sparse else (luma + plane, plane)
        if frame[f.IS_RGB]:
            _interleave(
                planes[luma : luma + right], planes[blue:], planes[blue + step :], out[line:]
            )
        for x in range(0, 0 if frame[f.IS_RGB] else right, PIXELS):
            to_rgb(planes, luma + x, blue + x, blue + step + x, out, line + 3 * x)


@inlined
def _true_chroma(frame: Array, box: Array, axis: int) -> int:
    """How many of the box's chroma samples are truly the image's. Past them, the edge repeats."""
    ratio = frame[f.RATIO_X + axis]
    unit = frame[f.MCU_WIDTH + axis] // ratio
    return int(min(unit * box[2 + axis], -(-frame[f.WIDTH + axis] // ratio)) - unit * box[axis])


@lean
def _repeat(planes: Array, start: int, to: int, ratio: int, count: int) -> None:
    for phase in range(ratio):
        for x in range(-(-count // ratio)):
            planes[_U(to + ratio * x + phase)] = planes[_U(start + x)]


@lean
def _blend_rows(near: Array, far: Array, bias: int, out: Array) -> None:
    for x in range(len(out)):
        out[x] = (3 * near[x] + far[x] + bias) >> 2


@lean
def _interleave(red: Array, green: Array, blue: Array, out: Array) -> None:
    for x in range(len(red)):
        out[_U(3 * x)], out[_U(3 * x + 1)], out[_U(3 * x + 2)] = red[x], green[x], blue[x]
