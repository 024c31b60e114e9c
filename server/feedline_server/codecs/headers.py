"""Reads a JPEG's size and orientation without decoding it."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg.frame import begins_with, number_at
from feedline_server.jit.compiled import lean, signed

# What `jpeg_header` gives in place of an orientation.
UNUSUAL, TRUNCATED = 0, -1
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN, _APP1, _ORIENTATION_TAG = 0xDA, 0xE1, 0x0112
_EXIF = int.from_bytes(b"Exif\0\0", "big")
_XMP = np.frombuffer(b"http://ns.adobe.com/xap/1.0/\0", np.uint8)
_XMP_ORIENTATION = np.frombuffer(b"tiff:Orientation", np.uint8)


@lean
def jpeg_header(data: Array) -> tuple[int, int, int]:
    """The width, height and orientation of an 8-bit grey or colour JPEG."""
    at, frame, orientation = 2 if begins_with(data, 0, 2, 0xFFD8) else len(data), 0, 0
    has_exif, by_xmp = False, 1
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + number_at(data, at + 2)
        if marker in _HUFFMAN_FRAMES and not frame:
            frame = at + 4
        elif marker == _APP1 and not has_exif and begins_with(data, at + 4, 6, _EXIF):
            has_exif, orientation = True, _orientation(data[at + 4 : end])
        elif marker == _APP1 and holds(data, at + 4, _XMP):
            by_xmp = _xmp_orientation(data[at + 4 : end])
        elif marker == 0xFF or marker in _HUFFMAN_FRAMES:
            break
        elif marker == _START_OF_SCAN:
            # A region above the cut would decode, and so fail in some epochs only.
            if not _has_end(data, at):
                return 0, 0, TRUNCATED
            if not frame or data[frame] != 8 or data[frame + 5] not in (1, 3):
                break
            return number_at(data, frame + 3), number_at(data, frame + 1), orientation or by_xmp
        at = end
    return 0, 0, UNUSUAL


@lean
def _has_end(data: Array, scan: int) -> bool:
    at = len(data) - 2
    while at >= scan and number_at(data, at) != 0xFFD9:
        at -= 1
    return at >= scan


@lean
def holds(data: Array, at: int, text: Array) -> bool:
    same = 0
    while same < len(text) and at + same < len(data) and data[at + same] == text[same]:
        same += 1
    return same == len(text)


@lean
def _xmp_orientation(xmp: Array) -> int:
    """It is written as an attribute, `="6"`, or as an element, `>6<`."""
    for at in range(len(xmp) - len(_XMP_ORIENTATION) - 2):
        if xmp[at] == _XMP_ORIENTATION[0] and holds(xmp, at, _XMP_ORIENTATION):
            after = at + len(_XMP_ORIENTATION)
            is_attribute = xmp[after] == ord("=") and xmp[after + 1] == ord('"')
            value = signed(xmp[after + (2 if is_attribute else 1)]) - ord("0")
            if (is_attribute or xmp[after] == ord(">")) and 1 <= value <= 8:
                return value
    return 1


@lean
def _orientation(exif: Array) -> int:
    """0 if it states none."""
    # Pillow's Exif reads every tag, which costs a tenth as much as decoding a photograph.
    tiff = exif[6 if begins_with(exif, 0, 6, _EXIF) else 0 :]
    directory = _tiff_number(tiff, 4, 4)
    for number in range(_tiff_number(tiff, directory, 2)):
        entry = directory + 2 + 12 * number
        if _tiff_number(tiff, entry, 2) == _ORIENTATION_TAG:
            value = _tiff_number(tiff, entry + 8, 4 if _tiff_number(tiff, entry + 2, 2) == 4 else 2)
            return value if 1 <= value <= 8 else 1
    return 0


@lean
def _tiff_number(tiff: Array, at: int, size: int) -> int:
    """-1 if it is not all there."""
    if at < 0 or at + size > len(tiff):
        return -1
    value, is_little = 0, begins_with(tiff, 0, 2, 0x4949)
    for index in range(size):
        value = value << 8 | signed(tiff[at + (size - 1 - index if is_little else index)])
    return value
