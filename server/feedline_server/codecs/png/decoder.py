"""Walks a PNG's chunks, inflates its lines and makes them RGB."""

from __future__ import annotations

import numpy as np
from numba import types

from feedline.fields import Array
from feedline_server.codecs.headers import UNUSUAL, holds
from feedline_server.codecs.jpeg.frame import begins_with, number_at
from feedline_server.codecs.png.filters import unfilter
from feedline_server.jit.compiled import inlined, lean, signed
from feedline_server.jit.native import c_function, copy, library_of

_ISAL, _WORD, _U = library_of("isal.isal_zlib"), types.intp, np.uintp
_crc32 = c_function(_ISAL, ["crc32_gzip_refl"], types.uint32(types.uint32, _WORD, _WORD))
_begin_inflating = c_function(_ISAL, ["isal_inflate_init"], types.void(_WORD))
_inflate = c_function(_ISAL, ["isal_inflate"], types.intc(_WORD))
# ISA-L's `struct inflate_state` takes 87,368 bytes. These fields of it count in words of 8 bytes,
_STATE_BYTES, _NEXT_OUT, _NEXT_IN = 1 << 17, 0, 2
_AVAIL_OUT, _AVAIL_IN = 2, 8  # and these in words of 4.

_START = np.frombuffer(b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR", np.uint8)
_WIDTH_AT, _HEIGHT_AT, _DEPTH_AT, _COLOURS_AT, _SECOND_CHUNK = 16, 20, 24, 25, 33
_IHDR, _PLTE, _IDAT, _IEND, _ACTL, _EXIF, _TEXT, _ZTXT, _ITXT = (
    int.from_bytes(name, "big") for name in b"IHDR PLTE IDAT IEND acTL eXIf tEXt zTXt iTXt".split()
)
_GREY, _RGB, _PALETTE = 0, 2, 3
# By the type of colour.
_CHANNELS = np.array([1, 0, 3, 1, 2, 0, 4])
# How the keywords begin of the text chunks that may state an orientation.
_XMP, _RAW_EXIF, _PLAIN_EXIF = (
    np.frombuffer(keyword, np.uint8) for keyword in (b"XML:", b"Raw profile type exif", b"exif")
)


def memory_for(regions: Array, widths: Array, lengths: Array) -> Array:
    """The bytes that suffice to decode each region, of files of these widths and lengths."""
    lines = (4 * widths + 1) * (regions[:, 1] + regions[:, 3] + 1)
    sizes: Array = _STATE_BYTES + lengths + lines + 3 * regions[:, 2] * regions[:, 3]
    return sizes


@lean
def png_header(data: Array) -> tuple[int, int, int]:
    """The width, height and orientation. The width is 0 unless `decode_png` takes this kind."""
    if len(data) < _SECOND_CHUNK or not holds(data, 0, _START):
        return 0, 0, UNUSUAL
    depth, colours = signed(data[_DEPTH_AT]), signed(data[_COLOURS_AT])
    is_packed = depth in (1, 2, 4) and colours in (_GREY, _PALETTE)
    if not (is_packed or (depth == 8 and colours < len(_CHANNELS) and _CHANNELS[colours])):
        return 0, 0, UNUSUAL
    if not begins_with(data, _COLOURS_AT + 1, 3, 0):  # The last of these is for interlacing.
        return 0, 0, UNUSUAL
    at, orientation, palettes, pixels_end = 8, 1, 0, 0
    while at + 12 <= len(data) and at + 12 + _number_at(data, at) <= len(data):
        name, end = _number_at(data, at + 4), at + 12 + _number_at(data, at)
        if name == _IDAT and pixels_end in (0, at):
            pixels_end = end
        elif name in (_IDAT, _ACTL) or (name == _IHDR and at > 8) or not _is_sound(data, at):
            break
        elif name == _PLTE:
            palettes += 2 if pixels_end or (end - at) % 3 or end - at > 12 + 3 * 256 else 1
        elif name == _EXIF or (name in (_TEXT, _ZTXT, _ITXT) and _may_turn(data, at + 8)):
            orientation = UNUSUAL
        elif name == _IEND:
            if not pixels_end or (colours == _PALETTE and palettes != 1):
                break
            return _number_at(data, _WIDTH_AT), _number_at(data, _HEIGHT_AT), orientation
        at = end
    return 0, 0, UNUSUAL


@inlined
def _number_at(data: Array, at: int) -> int:
    return number_at(data, at) << 16 | number_at(data, at + 2)


@lean
def _is_sound(data: Array, chunk: int) -> bool:
    length = _number_at(data, chunk)
    found = signed(_crc32(0, data[chunk + 4 :].ctypes.data, 4 + length))
    return found == _number_at(data, chunk + 8 + length)


@lean
def _may_turn(data: Array, at: int) -> bool:
    return holds(data, at, _XMP) or holds(data, at, _RAW_EXIF) or holds(data, at, _PLAIN_EXIF)


@lean
def decode_png(data: Array, region: Array, memory: Array) -> tuple[int, int]:
    """As `decode_baseline`, for a file that `png_header` has taken."""
    depth, colours = signed(data[_DEPTH_AT]), signed(data[_COLOURS_AT])
    left, top, width, height = region[0], region[1], region[2], region[3]
    bits = depth * _CHANNELS[colours]
    # Each line begins with its filter's number. A line of zeros stands above the first.
    pitch = 1 + (_number_at(data, _WIDTH_AT) * bits + 7) // 8
    lines_at = _STATE_BYTES + len(data)
    rgb_at = lines_at + pitch * (top + height + 1)
    if len(memory) < rgb_at + 3 * width * height or left + width > _number_at(data, _WIDTH_AT):
        return -1, 0
    stream, lines, size, at = memory[_STATE_BYTES:lines_at], memory[lines_at:rgb_at], 0, 8
    palette = data[:0]
    while _number_at(data, at + 4) != _IEND:
        length, name = _number_at(data, at), _number_at(data, at + 4)
        if name == _PLTE:
            palette = data[at + 8 : at + 8 + length]
        elif name == _IDAT:
            if not _is_sound(data, at):
                return -1, 0
            copy(stream, size, data, at + 8, length)
            size += length
        at += 12 + length
    if not _fill(lines[pitch:], stream[:size], memory[:_STATE_BYTES]):
        return -1, 0
    for x in range(pitch):
        lines[x] = 0
    needed = ((left + width) * bits + 7) // 8
    for at in range(pitch + 1, len(lines), pitch):
        line, above = lines[at : at + needed], lines[at - pitch : at - pitch + needed]
        if not unfilter(signed(lines[at - 1]), line, above, max(bits // 8, 1)):
            return -1, 0
    first = (top + 1) * pitch + 1
    if colours == _RGB:
        return lines_at + first + 3 * left, pitch
    for y in range(height):
        rgb = memory[rgb_at + 3 * width * y :][: 3 * width]
        if not _to_rgb(lines[first + y * pitch :], left, depth, colours, palette, rgb):
            return -1, 0
    return rgb_at, 3 * width


@lean
def _fill(out: Array, stream: Array, state: Array) -> bool:
    """Inflates as much of a zlib stream as `out` holds."""
    header = number_at(stream, 0) if len(stream) > 2 else 0
    if header % 31 or header & 0x8F20 != 0x0800:  # Deflate, with no dictionary.
        return False
    _begin_inflating(state.ctypes.data)
    pointers, counts = state.view(np.int64), state.view(np.uint32)
    pointers[_NEXT_OUT], counts[_AVAIL_OUT] = out.ctypes.data, len(out)
    pointers[_NEXT_IN], counts[_AVAIL_IN] = stream[2:].ctypes.data, len(stream) - 2
    return bool(_inflate(state.ctypes.data) == 0 and counts[_AVAIL_OUT] == 0)


@lean
def _to_rgb(line: Array, left: int, depth: int, colours: int, palette: Array, rgb: Array) -> bool:
    """It drops alpha. False if a pixel's colour is not in the palette."""
    channels, most = _CHANNELS[colours], (1 << depth) - 1
    for x in range(len(rgb) // 3):
        bit = (left + x) * channels * depth
        at, to = _U(bit >> 3), _U(3 * x)
        value = signed(line[at]) >> 8 - depth - (bit & 7) & most
        if colours == _PALETTE:
            if 3 * value >= len(palette):
                return False
            copy(rgb, to, palette, 3 * value, 3)
        elif channels == 4:
            copy(rgb, to, line, at, 3)
        else:
            rgb[to] = rgb[to + _U(1)] = rgb[to + _U(2)] = value * (255 // most)
    return True
