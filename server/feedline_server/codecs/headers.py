"""What can be known of a file without decoding it. It goes by content, never by name."""

from __future__ import annotations

import numpy as np
from PIL import UnidentifiedImageError

from feedline.fields import Array
from feedline_server.codecs.jpeg.frame import begins_with, number_at
from feedline_server.codecs.libraries import BadImageError, open_with_pillow
from feedline_server.jit.compiled import compiled, lean, signed

# What `jpeg_header` gives in place of an orientation.
UNUSUAL, TRUNCATED = 0, -1
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN, _APP1, _ORIENTATION_TAG = 0xDA, 0xE1, 0x0112
_EXIF = int.from_bytes(b"Exif\0\0", "big")


@lean
def jpeg_header(data: Array) -> tuple[int, int, int]:
    """The width, height and orientation of an 8-bit grey or colour JPEG."""
    at, frame, orientation = 2 if begins_with(data, 0, 2, 0xFFD8) else len(data), 0, 0
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + number_at(data, at + 2)
        if marker in _HUFFMAN_FRAMES and not frame:
            frame = at + 4
        elif marker == _APP1 and not orientation and begins_with(data, at + 4, 6, _EXIF):
            orientation = _orientation(data[at + 4 : end])
        elif marker == 0xFF or marker in _HUFFMAN_FRAMES:
            break
        elif marker == _START_OF_SCAN:
            # A region above the cut would decode, and so fail in some epochs only.
            if not _has_end(data, at):
                return 0, 0, TRUNCATED
            if not frame or data[frame] != 8 or data[frame + 5] not in (1, 3):
                break
            return number_at(data, frame + 3), number_at(data, frame + 1), max(orientation, 1)
        at = end
    return 0, 0, UNUSUAL


def header_by_pillow(data: bytes) -> tuple[int, int, int]:
    """The width, height and orientation of any image."""
    if not data:
        raise BadImageError("it is empty")
    try:
        with open_with_pillow(data) as image:
            # Pillow turns a TIFF upright by itself.
            exif = b"" if image.format == "TIFF" else image.info.get("exif", b"")
            return *image.size, _orientation(np.frombuffer(bytearray(exif), np.uint8))
    except UnidentifiedImageError:
        raise BadImageError("it is not an image of a known format, or its header is cut") from None
    except Exception as error:  # Pillow's readers raise many kinds.
        raise BadImageError(f"its header is damaged ({error})") from None


@lean
def _has_end(data: Array, scan: int) -> bool:
    at = len(data) - 2
    while at >= scan and number_at(data, at) != 0xFFD9:
        at -= 1
    return at >= scan


@compiled
def _orientation(exif: Array) -> int:
    # Pillow's Exif reads every tag, which costs a tenth as much as decoding a photograph.
    tiff = exif[6 if begins_with(exif, 0, 6, _EXIF) else 0 :]
    directory = _tiff_number(tiff, 4, 4)
    for number in range(_tiff_number(tiff, directory, 2)):
        entry = directory + 2 + 12 * number
        if _tiff_number(tiff, entry, 2) == _ORIENTATION_TAG:
            value = _tiff_number(tiff, entry + 8, 4 if _tiff_number(tiff, entry + 2, 2) == 4 else 2)
            return value if 1 <= value <= 8 else 1
    return 1


@lean
def _tiff_number(tiff: Array, at: int, size: int) -> int:
    """-1 if it is not all there."""
    if at < 0 or at + size > len(tiff):
        return -1
    value, is_little = 0, begins_with(tiff, 0, 2, 0x4949)
    for index in range(size):
        value = value << 8 | signed(tiff[at + (size - 1 - index if is_little else index)])
    return value
