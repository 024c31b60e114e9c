"""Reads a JPEG's segments up to its scan, into a row of numbers."""

from __future__ import annotations

from feedline.fields import Array
from feedline_server.compiled import inlined, lean, signed

# An MCU is the blocks of all components that cover one patch of the image.
WIDTH, HEIGHT, COMPONENTS, MCU_WIDTH, MCU_HEIGHT, ACROSS, DOWN = range(7)
LUMA_BLOCKS = 7  # Of an MCU. Each other component has one.
INTERVAL = 8  # MCUs between restarts, or 0.
FRAME_AT, SCAN_HEADER_AT, SCAN_AT = 9, 10, 11
DC_OF, AC_OF = 12, 15  # Each component's tables, numbered 0 to 3 and 4 to 7.
TABLE_AT = 18  # Where each of those has its counts of codes, or 0.
STEPS_AT = 26  # Where each of four tables of quantization has its 8-bit steps, or 0.
NOT_YCC = 30  # Whether a decoder may take its three components for other than YCbCr.
FRAME_SIZE = 31

BASELINE, EXTENDED, HUFFMAN, SCAN, QUANTIZATION, RESTARTS = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
JFIF, ADOBE, _COMMENT = 0xE0, 0xEE, 0xFE
_LONGEST_SIDE = 65500  # As in libjpeg.
_LUMA_SAMPLINGS = (0x11, 0x21, 0x12, 0x22, 0x41)


@inlined
def number_at(data: Array, at: int) -> int:
    return signed(data[at]) << 8 | signed(data[at + 1])


@lean
def read_frame(data: Array, frame: Array) -> bool:
    """Whether it is a JPEG of 8 bits whose first scan has all of one or three components."""
    for field in range(FRAME_SIZE):
        frame[field] = 0
    if len(data) < 2 or number_at(data, 0) != 0xFFD8:
        return False
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, body, end = data[at + 1], at + 4, at + 2 + number_at(data, at + 2)
        if not body <= end <= len(data):
            return False
        if marker in (BASELINE, EXTENDED):
            if frame[FRAME_AT] or not _read_sizes(data, body, end, frame):
                return False
        elif marker == HUFFMAN:
            if not _find_tables(data, body, end, frame):
                return False
        elif marker == QUANTIZATION:
            if not _find_steps(data, body, end, frame):
                return False
        elif marker == ADOBE:
            frame[NOT_YCC] |= end < body + 12 or data[body + 11] != 1
        elif marker == RESTARTS and end == body + 2:
            frame[INTERVAL] = number_at(data, body)
        elif marker == SCAN:
            frame[SCAN_HEADER_AT], frame[SCAN_AT] = at, end
            frame[NOT_YCC] &= frame[COMPONENTS] == 3
            return frame[FRAME_AT] != 0 and _read_scan_header(data, body, end, frame)
        elif marker != _COMMENT and marker & 0xF0 != JFIF:
            return False
        at = end
    return False


@lean
def _read_sizes(data: Array, at: int, end: int, frame: Array) -> bool:
    count = signed(data[at + 5]) if at + 6 <= end else 0
    if count not in (1, 3) or end != at + 6 + 3 * count or data[at] != 8:
        return False
    sampling = signed(data[at + 7])
    if sampling not in _LUMA_SAMPLINGS:
        return False
    if count == 1:
        sampling = 0x11  # A scan of one component is not interleaved, whatever it states.
    elif data[at + 10] != 0x11 or data[at + 13] != 0x11:
        return False
    elif data[at + 9] in (data[at + 6], data[at + 12]) or data[at + 6] == data[at + 12]:
        return False  # Decoders differ on components with one name.
    frame[FRAME_AT], frame[COMPONENTS] = at, count
    frame[HEIGHT], frame[WIDTH] = number_at(data, at + 1), number_at(data, at + 3)
    frame[MCU_WIDTH], frame[MCU_HEIGHT] = 8 * (sampling >> 4), 8 * (sampling & 15)
    frame[LUMA_BLOCKS] = (sampling >> 4) * (sampling & 15)
    frame[ACROSS] = -(-frame[WIDTH] // frame[MCU_WIDTH])
    frame[DOWN] = -(-frame[HEIGHT] // frame[MCU_HEIGHT])
    frame[NOT_YCC] |= data[at + 6] == 0x52  # The R of components that are named R, G and B.
    return bool(0 < frame[WIDTH] <= _LONGEST_SIDE and 0 < frame[HEIGHT] <= _LONGEST_SIDE)


@lean
def _find_steps(data: Array, at: int, end: int, frame: Array) -> bool:
    while at < end:
        kind = signed(data[at])
        if kind & 0xEC:
            return False
        frame[STEPS_AT + (kind & 3)] = at + 1 if kind < 16 else 0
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
        if not (frame[TABLE_AT + dc] and frame[TABLE_AT + ac]):
            return False
    return bool(data[end - 3] == 0 and data[end - 2] == 63 and data[end - 1] == 0)
