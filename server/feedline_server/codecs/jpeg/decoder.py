"""Decodes a region of a JPEG: it walks or seeks to the blocks, and decodes only those."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg import progressive
from feedline_server.codecs.jpeg.huffman import build_tables
from feedline_server.codecs.jpeg.scan import (
    LOOK_SIZE,
    POSITION,
    Room,
    Scan,
    build_looks,
    find_box,
    limit_of,
    open_scan,
    read_block,
    restart,
    seek,
    walk,
)
from feedline_server.codecs.jpeg.transform import PIXELS, inverse_dct, to_rgb, upsample
from feedline_server.jit.compiled import inlined, lean

_U = np.uintp
# A region's MCUs reach at most 32 pixels past each of its sides.
_SLACK = 64


def memory_for(regions: Array) -> Array:
    """The bytes that suffice to decode each region."""
    pitch, height = regions[:, 2] + _SLACK + 2 * PIXELS, regions[:, 3]
    sizes: Array = 3 * pitch * (2 * height + _SLACK + 1)
    return sizes


def memory_for_scans(regions: Array, widths: Array) -> Array:
    """What a progressive file takes as well: its coefficients, and a mask for each block."""
    above = (widths + _SLACK) * (regions[:, 1] + regions[:, 3] + _SLACK)
    sizes: Array = 6 * (regions[:, 2] + _SLACK) * (regions[:, 3] + _SLACK) + 3 * above // 8 + 256
    return sizes


@lean
def decode_baseline(
    data: Array, marks: Array, region: Array, memory: Array, room: Room
) -> tuple[int, int]:
    """Puts RGB in `memory`. Gives the place of the region's corner there, and the bytes to a row.

    The place is -1 if the file is damaged, or not of the kind that `read_frame` takes.
    """
    start, stride, plane = _lay_out(data, region, len(memory), room)
    if start < 0 or room.frame[f.IS_PROGRESSIVE]:
        return -1, 0
    if not _fill_planes(data, marks, room, memory[start:], stride, plane):
        return -1, 0
    return _convert(room.frame, room.box, region, memory[start:], stride, plane, memory)


@lean
def decode_progressive(data: Array, region: Array, memory: Array, room: Room) -> tuple[int, int]:
    """As `decode_baseline`."""
    start, stride, plane = _lay_out(data, region, len(memory), room)
    if start < 0 or not room.frame[f.IS_PROGRESSIVE]:
        return -1, 0
    if not progressive.fill_planes(data, room, memory[start:], stride, plane):
        return -1, 0
    return _convert(room.frame, room.box, region, memory[start:], stride, plane, memory)


@lean
def _lay_out(data: Array, region: Array, size: int, room: Room) -> tuple[int, int, int]:
    """Reads the frame. Gives where the planes start, or -1, and the bytes of a row and of a plane.

    After the RGB come three planes and two rows of upsampled chroma. Their rows have a margin.
    """
    frame, box = room.frame, room.box
    if not (f.read_frame(data, frame) and find_box(frame, region, box)):
        return -1, 0, 0
    pitch = -(-(box[2] - box[0]) * frame[f.MCU_WIDTH] // PIXELS) * PIXELS
    start, stride = 3 * region[3] * pitch, pitch + PIXELS
    plane = stride * (box[3] - box[1]) * frame[f.MCU_HEIGHT]
    return start if start + 3 * (plane + stride) <= size else -1, stride, plane


@lean
def _fill_planes(
    data: Array, marks: Array, room: Room, planes: Array, stride: int, plane: int
) -> bool:
    """Component c's first sample goes at `stride + c * plane`."""
    frame, box, place, block, passed = room.frame, room.box, room.place, room.block, 0
    end, count = open_scan(data, (box[3] - 1) * frame[f.ACROSS] + box[2], marks, room)
    if end < 0 or not build_tables(data, frame, room.tables):
        return False
    build_looks(data, frame, room.looks)
    scan = Scan(data, frame, room.tables, room.bits, end, room.restarts[:count])
    luma_width, luma_height = frame[f.MCU_WIDTH], frame[f.MCU_HEIGHT]
    chroma_width, chroma_height = luma_width // frame[f.RATIO_X], luma_height // frame[f.RATIO_Y]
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
            for component in range(frame[f.COMPONENTS]):
                width = chroma_width if component else luma_width
                height = chroma_height if component else luma_height
                corner = component * plane + (1 + row * height) * stride + column * width
                look, x, y = room.looks[component], 0, 0
                while y < height:
                    if not read_block(scan, component, look, place, block):
                        return False
                    at = corner + y * stride + x
                    if not inverse_dct(block, look[LOOK_SIZE:], planes, at, stride):
                        return False
                    x, y = (x + 8, y) if x + 8 < width else (0, y + 8)
            if place[POSITION] > limit_of(scan, first + column):
                return False
    return True


@lean
def _convert(
    frame: Array, box: Array, region: Array, planes: Array, stride: int, plane: int, out: Array
) -> tuple[int, int]:
    """As libjpeg does, it blends chroma that is halved, and repeats any that is sparser."""
    left, top = region[0] - box[0] * frame[f.MCU_WIDTH], region[1] - box[1] * frame[f.MCU_HEIGHT]
    right, height, pitch = left + region[2], region[3], stride - PIXELS
    ratio_x, ratio_y, is_grey = frame[f.RATIO_X], frame[f.RATIO_Y], frame[f.COMPONENTS] == 1
    blends, is_sparse = ratio_x <= 2 and ratio_y <= 2, ratio_x * ratio_y > 1
    columns, rows = _true_chroma(frame, box, 0), _true_chroma(frame, box, 1)
    spare = 3 * plane + stride
    for index in range(2 * stride if is_grey else 0):
        planes[spare + index] = 128
    for y in range(top, top + height):
        near = y // ratio_y
        far = max(0, min(near + 2 * (y & 1) - 1, rows - 1)) if ratio_y == 2 else near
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
        luma, line = (1 + y) * stride, 3 * (y - top) * pitch
        blue, step = (spare, stride) if is_grey or is_sparse else (luma + plane, plane)
        if frame[f.IS_RGB]:
            _interleave(
                planes[luma : luma + right], planes[blue:], planes[blue + step :], out[line:]
            )
        for x in range(0, 0 if frame[f.IS_RGB] else right, PIXELS):
            to_rgb(planes, luma + x, blue + x, blue + step + x, out, line + 3 * x)
    return 3 * left, 3 * pitch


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
