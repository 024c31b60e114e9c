"""Decodes a region of a PNG: walks its chunks, inflates its lines, and undoes their filters.

ISA-L inflates it. Every chunk's checksum is compared, so damage below the region shows too.
Whatever is unusual or damaged is declined, and goes to Pillow.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from feedline.fields import Array
from feedline_server.codecs.headers import UNUSUAL, holds
from feedline_server.codecs.jpeg.frame import begins_with, number_at
from feedline_server.codecs.words import pointer_to
from feedline_server.jit.compiled import inlined, intrinsic, lean, signed
from feedline_server.jit.native import c_function, copy, library_of

_U = np.uintp
_SUB, _UP, _AVERAGE, _PAETH = range(1, 5)
_BYTE = ir.IntType(8)
_PIXEL, _LANES = ir.VectorType(_BYTE, 4), ir.VectorType(ir.IntType(16), 4)


@lean
def unfilter(kind: int, line: Array, above: Array, step: int) -> bool:
    """`step` is the bytes of a pixel, or 1 if it has less. False if there is no such filter."""
    if kind == _UP:
        for x in range(len(line)):
            line[x] += above[x]
    elif kind == _SUB:
        for x in range(len(line) - step):
            line[_U(x + step)] += line[x]
    elif kind == _AVERAGE:
        for x in range(step):
            line[x] += above[x] >> 1
        for x in range(len(line) - step):
            line[_U(x + step)] += (signed(line[x]) + signed(above[_U(x + step)])) >> 1
    elif kind == _PAETH:
        # The last pixel is left out, as a load of four bytes would pass the line's end.
        pixels = len(line) // step - 1 if step >= 3 else 0
        if step == 3:
            _paeth_of_colours(line, above, pixels, 3)
        elif step == 4:
            _paeth_of_colours(line, above, pixels, 4)
        for x in range(0 if pixels else step):
            line[x] += above[x]
        for x in range(max(pixels - 1, 0) * step, len(line) - step):
            left, up, corner = line[_U(x)], above[_U(x + step)], above[_U(x)]
            line[_U(x + step)] += _paeth(signed(left), signed(up), signed(corner))
    return kind <= _PAETH


@inlined
def _paeth(left: int, up: int, corner: int) -> int:
    """Whichever is nearest to `left + up - corner`, by masks, as branches would be mispredicted."""
    from_left, from_up = abs(up - corner), abs(left - corner)
    from_corner = abs(left + up - 2 * corner)
    other = up ^ (up ^ corner) & (from_corner - from_up) >> 63
    return left ^ (left ^ other) & ((from_up - from_left) | (from_corner - from_left)) >> 63


@intrinsic
def _paeth_of_colours(_: Any, line: Any, above: Any, pixels: Any, step: Any) -> Any:
    """The same for a line's first pixels, with a lane for each channel. `step` is a literal."""
    if not isinstance(step, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def load(kind: Any, array: Any, at: Any) -> Any:
            pointer = pointer_to(context, builder, kind, array, at, _PIXEL, 4)
            return builder.zext(builder.load(pointer, align=1), _LANES)

        def choose(a: Any, b: Any, if_at_most: Any, otherwise: Any) -> Any:
            return builder.select(builder.icmp_signed("<=", a, b), if_at_most, otherwise)

        size = step.literal_value
        lefts, corners = (cgutils.alloca_once_value(builder, _LANES(0)) for _side in range(2))
        with cgutils.for_range(builder, arguments[2]) as loop:
            at = builder.mul(loop.index, loop.index.type(size))
            left, corner = builder.load(lefts), builder.load(corners)
            up = load(above, arguments[1], at)
            # Comparing both neighbours with one threshold shortens the wait for the left pixel.
            threshold = builder.sub(builder.sub(builder.mul(corner, _LANES(3)), up), left)
            low, high = choose(left, up, left, up), choose(left, up, up, left)
            guess = choose(threshold, low, high, choose(high, threshold, low, corner))
            made = builder.and_(builder.add(guess, load(line, arguments[0], at)), _LANES(255))
            builder.store(made, lefts)
            builder.store(up, corners)
            kept = ir.Constant(ir.VectorType(ir.IntType(32), size), list(range(size)))
            made = builder.trunc(
                builder.shuffle_vector(made, made, kept), ir.VectorType(_BYTE, size)
            )
            target = pointer_to(context, builder, line, arguments[0], at, made.type, size)
            builder.store(made, target, align=1)

    return types.void(line, above, types.intp, step), emit


_ISAL, _WORD = library_of("isal.isal_zlib"), types.intp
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
