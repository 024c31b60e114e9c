"""Reads a JPEG's segments up to its scan, into a row of numbers."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import inlined, lean, signed

# An MCU is the blocks of all components that cover one patch of the image.
WIDTH, HEIGHT, COMPONENTS, MCU_WIDTH, MCU_HEIGHT, ACROSS, DOWN = range(7)
LUMA_BLOCKS, CHROMA_BLOCKS = 7, 8  # Of an MCU. Both chroma components have the same number.
RATIO_X, RATIO_Y = 9, 10  # Pixels to a sample of chroma.
INTERVAL = 11  # MCUs between restarts, or 0.
FRAME_AT, SCAN_AT = 12, 13
IS_RGB = 14  # Whether its three components need no conversion.
DC_OF, AC_OF = 15, 18  # Each component's tables, numbered 0 to 3 and 4 to 7.
TABLE_AT = 21  # Where each of those has its counts of codes, or 0.
STEPS_AT = 29  # Where each of four tables of quantization begins, or 0.
IS_PROGRESSIVE = 33
HEADER_AT = 34  # Of the scan, which ends at SCAN_AT.
FRAME_SIZE = 35

_BASELINE, _EXTENDED, _PROGRESSIVE, _HUFFMAN = 0xC0, 0xC1, 0xC2, 0xC4
END_OF_IMAGE, _SCAN = 0xD9, 0xDA
_QUANTIZATION, _RESTARTS, _JFIF, _ADOBE, _COMMENT = 0xDB, 0xDD, 0xE0, 0xEE, 0xFE
# As in libjpeg.
_LONGEST_SIDE, MOST_BLOCKS = 65500, 10
# libjpeg upsamples the chroma of a narrower image in another way.
_NARROWEST = 5
LARGEST_FILE = (1 << 25) - 1
# Each coefficient's place in the block, by its place in the file.
ZIGZAG = np.array(
    sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8)),
    np.uint8,
)


@inlined
def number_at(data: Array, at: int) -> int:
    return signed(data[at]) << 8 | signed(data[at + 1])


@inlined
def begins_with(data: Array, at: int, count: int, text: int) -> bool:
    """`text` is `count` bytes, the first highest."""
    found = 0
    for index in range(at, min(at + count, len(data))):
        found = found << 8 | signed(data[index])
    return at + count <= len(data) and found == text


@inlined
def component_of(frame: Array, block: int) -> int:
    """Of an MCU's block."""
    luma = frame[LUMA_BLOCKS]
    return int(block >= luma) + int(block >= luma + frame[CHROMA_BLOCKS])


@inlined
def blocks_in_mcu(frame: Array, component: int) -> tuple[int, int]:
    """Across and down."""
    across, down = frame[MCU_WIDTH] >> 3, frame[MCU_HEIGHT] >> 3
    return (across // frame[RATIO_X], down // frame[RATIO_Y]) if component else (across, down)


@inlined
def has_steps(data: Array, frame: Array, component: int) -> bool:
    number = signed(data[frame[FRAME_AT] + 8 + 3 * component])
    return number <= 3 and bool(frame[STEPS_AT + number])


@inlined
def step_of(data: Array, frame: Array, component: int, index: int) -> int:
    """The step of quantization of a block's coefficient, by its place in the file."""
    at = frame[STEPS_AT + signed(data[frame[FRAME_AT] + 8 + 3 * component])]
    return number_at(data, at + 1 + 2 * index) if data[at] >> 4 else signed(data[at + 1 + index])


@lean
def read_frame(data: Array, frame: Array) -> bool:
    """Whether Feedline's decoders take it: 8 bits, and one or three components.

    Unless it is progressive, those must be in one scan.
    """
    for field in range(FRAME_SIZE):
        frame[field] = 0
    if not 2 <= len(data) <= LARGEST_FILE or number_at(data, 0) != 0xFFD8:
        return False
    if not read_segments(data, 2, frame):
        return False
    return bool(frame[IS_PROGRESSIVE]) or _read_scan_header(
        data, frame[HEADER_AT], frame[SCAN_AT], frame
    )


@lean
def read_segments(data: Array, at: int, frame: Array) -> bool:
    """Those from `at` up to the next scan."""
    is_first, is_jfif, transform = frame[SCAN_AT] == 0, False, -1
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, body, end = data[at + 1], at + 4, at + 2 + number_at(data, at + 2)
        if not body <= end <= len(data):
            return False
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            if frame[FRAME_AT] or not _read_sizes(data, body, end, frame):
                return False
            frame[IS_PROGRESSIVE] = marker == _PROGRESSIVE
        elif marker == _HUFFMAN:
            if not _find_tables(data, body, end, frame):
                return False
        elif marker == _QUANTIZATION:
            if not (is_first and _find_steps(data, body, end, frame)):
                return False
        elif marker == _JFIF:
            is_jfif |= end >= body + 14 and begins_with(data, body, 5, 0x4A46494600)  # "JFIF"
        elif marker == _ADOBE:
            if end >= body + 12 and begins_with(data, body, 5, 0x41646F6265):  # "Adobe"
                transform = signed(data[body + 11])
        elif marker == _RESTARTS and end == body + 2:
            frame[INTERVAL] = number_at(data, body)
        elif marker == _SCAN:
            frame[HEADER_AT], frame[SCAN_AT] = body, end
            if is_first:
                frame[IS_RGB] = not is_jfif and _is_rgb(data, frame, transform)
            return bool(frame[FRAME_AT])
        elif marker != _COMMENT and marker & 0xF0 != _JFIF:
            return False
        at = end
    return False


@lean
def _is_rgb(data: Array, frame: Array, transform: int) -> bool:
    """libjpeg's guess: by Adobe's segment, or with none by the components' names."""
    if frame[COMPONENTS] != 3 or transform >= 0:
        return bool(frame[COMPONENTS] == 3 and transform == 0)
    names = frame[FRAME_AT] + 6
    return bool(data[names] == 0x52 and data[names + 3] == 0x47 and data[names + 6] == 0x42)


@lean
def _read_sizes(data: Array, at: int, end: int, frame: Array) -> bool:
    count = signed(data[at + 5]) if at + 6 <= end else 0
    if count not in (1, 3) or end != at + 6 + 3 * count or data[at] != 8:
        return False
    across, down = signed(data[at + 7]) >> 4, signed(data[at + 7]) & 15
    if not (1 <= across <= 4 and 1 <= down <= 4):
        return False
    if count == 1:  # A scan of one component is not interleaved, whatever it states.
        across = down = frame[RATIO_X] = frame[RATIO_Y] = 1
    elif not _read_chroma(data, at, across, down, frame):
        return False
    frame[FRAME_AT], frame[COMPONENTS] = at, count
    frame[HEIGHT], frame[WIDTH] = number_at(data, at + 1), number_at(data, at + 3)
    frame[MCU_WIDTH], frame[MCU_HEIGHT], frame[LUMA_BLOCKS] = 8 * across, 8 * down, across * down
    frame[ACROSS] = -(-frame[WIDTH] // frame[MCU_WIDTH])
    frame[DOWN] = -(-frame[HEIGHT] // frame[MCU_HEIGHT])
    return bool(_NARROWEST <= frame[WIDTH] <= _LONGEST_SIDE and 0 < frame[HEIGHT] <= _LONGEST_SIDE)


@lean
def _read_chroma(data: Array, at: int, luma_across: int, luma_down: int, frame: Array) -> bool:
    if data[at + 9] in (data[at + 6], data[at + 12]) or data[at + 6] == data[at + 12]:
        return False  # Decoders differ on components with one name.
    across, down = signed(data[at + 10]) >> 4, signed(data[at + 10]) & 15
    if data[at + 13] != data[at + 10] or not (across and down):
        return False
    if luma_across % across or luma_down % down:
        return False
    frame[RATIO_X], frame[RATIO_Y] = luma_across // across, luma_down // down
    frame[CHROMA_BLOCKS] = across * down
    return luma_across * luma_down + 2 * across * down <= MOST_BLOCKS


@lean
def _find_steps(data: Array, at: int, end: int, frame: Array) -> bool:
    while at < end:
        kind = signed(data[at])
        if kind & 0xEC:
            return False
        frame[STEPS_AT + (kind & 3)] = at
        at += 65 if kind < 16 else 129
    return at == end


@lean
def _find_tables(data: Array, at: int, end: int, frame: Array) -> bool:
    while at + 17 <= end:
        kind, codes = signed(data[at]), 0
        for length in range(1, 17):
            codes += signed(data[at + length])
        if kind & 0xEC or codes > 256:
            return False
        frame[TABLE_AT + (kind >> 2 | kind & 3)] = at + 1
        at += 17 + codes
    return at == end


@lean
def _read_scan_header(data: Array, at: int, end: int, frame: Array) -> bool:
    count = frame[COMPONENTS]
    if end != at + 4 + 2 * count or data[at] != count:
        return False
    for component in range(count):
        name, tables = data[at + 1 + 2 * component], signed(data[at + 2 + 2 * component])
        if name != data[frame[FRAME_AT] + 6 + 3 * component] or tables & 0xCC:
            return False
        dc, ac = tables >> 4, 4 + (tables & 3)
        frame[DC_OF + component], frame[AC_OF + component] = dc, ac
        if not (
            has_steps(data, frame, component) and frame[TABLE_AT + dc] and frame[TABLE_AT + ac]
        ):
            return False
    return bool(data[end - 3] == 0 and data[end - 2] == 63 and data[end - 1] == 0)
