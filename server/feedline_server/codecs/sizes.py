"""Reads an image's upright size from the first bytes of its file, where those tell it for sure."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.headers import jpeg_header
from feedline_server.codecs.jpeg.frame import begins_with, number_at
from feedline_server.jit.compiled import compiled, lean, signed
from feedline_server.jit.native import bytes_at, copy
from feedline_server.storage.blobs import Blobs

# What it gives in place of a width: only the whole file tells, or a longer start of it may.
NEEDS_FILE, NEEDS_MORE = 0, -1
_PNG, _IHDR, _RIFF, _WEBP, _LOSSY, _LOSSLESS, _EXTENDED = (
    int.from_bytes(name, "big")
    for name in (b"\x89PNG", b"IHDR", b"RIFF", b"WEBP", b"VP8 ", b"VP8L", b"VP8X")
)
_HAS_EXIF_OR_XMP = 0x0C
# Enough for the size of a PNG or a WebP.
_SHORTEST = 30


def sizes_from_starts(files: Blobs, length: int, exif: bool) -> Array:
    """Each one's width and height, from no more than its first `length` bytes."""
    sizes, room = np.zeros((len(files), 2), np.int64), np.empty(length + 2, np.uint8)
    _measure(files.addresses, files.sizes.clip(max=length), exif, room, sizes)
    return sizes


@compiled
def _measure(addresses: Array, lengths: Array, exif: bool, room: Array, sizes: Array) -> None:
    for row in range(len(lengths)):
        length = lengths[row]
        if length < _SHORTEST:
            continue
        data, width, height = bytes_at(addresses[row], length), NEEDS_FILE, 0
        if begins_with(data, 0, 2, 0xFFD8):
            # With an end, or the header would count as that of a truncated file.
            copy(room, 0, data, 0, length)
            room[length], room[length + 1] = 0xFF, 0xD9
            width, height, orientation = jpeg_header(room[: length + 2])
            if exif and orientation > 4:
                width, height = height, width
            if not width and length + 2 == len(room):
                width = NEEDS_MORE
        # A PNG may state its orientation after its pixels.
        elif begins_with(data, 0, 4, _PNG) and begins_with(data, 12, 4, _IHDR) and not exif:
            width = number_at(data, 16) << 16 | number_at(data, 18)
            height = number_at(data, 20) << 16 | number_at(data, 22)
        elif begins_with(data, 0, 4, _RIFF) and begins_with(data, 8, 4, _WEBP):
            width, height = _webp_size(data, exif)
        sizes[row, 0], sizes[row, 1] = width, height


@lean
def _webp_size(data: Array, exif: bool) -> tuple[int, int]:
    if begins_with(data, 12, 4, _LOSSY):
        return _bits(data, 26, 0, 14), _bits(data, 26, 16, 14)
    if begins_with(data, 12, 4, _LOSSLESS):
        return 1 + _bits(data, 21, 0, 14), 1 + _bits(data, 21, 14, 14)
    if begins_with(data, 12, 4, _EXTENDED) and not (exif and data[20] & _HAS_EXIF_OR_XMP):
        return 1 + _bits(data, 24, 0, 24), 1 + _bits(data, 26, 8, 24)
    return NEEDS_FILE, 0


@lean
def _bits(data: Array, at: int, first: int, count: int) -> int:
    """Of a little-endian word of four bytes."""
    word = 0
    for place in range(4):
        word |= signed(data[at + place]) << 8 * place
    return word >> first & (1 << count) - 1
