"""Decodes regions of a batch's images on the CPU. Every way to a region gives the same pixels."""

from __future__ import annotations

import numpy as np
from numba import types

from feedline.fields import Array
from feedline_server.codecs import png as png
from feedline_server.codecs import webp
from feedline_server.codecs.images import (
    BASELINE,
    FORM,
    FORMS,
    HEIGHT,
    LENGTH,
    ORIENTATION,
    OTHER_FILE,
    PIXELS,
    PNG,
    PROGRESSIVE,
    WEBP,
    WIDTH,
    Images,
    file_of,
    marks_in,
    pixels_of,
)
from feedline_server.codecs.jpeg import decoder as jpeg
from feedline_server.codecs.jpeg.scan import ROOM, Room, room_for
from feedline_server.codecs.libraries import (
    BadImageError,
    complaint_about,
    decode_by_library,
    decode_sound_jpeg,
    scratch,
)
from feedline_server.codecs.orientation import turned
from feedline_server.jit.background import BYTES, WORDS, caller_of, kernel, wait_for
from feedline_server.jit.compiled import compiled, inner

# Pillow keeps 4 bytes for a pixel, of the image, its crop and their conversion, and then copies.
LIBRARY_BYTES_PER_PIXEL = 16
# For a lossless WebP, libwebp keeps the whole image.
_WEBP_BYTES_PER_PIXEL = 5


def memory_needed(images: Array, regions: Array) -> Array:
    """What `stored_pixels` needs for each of these rows of a table."""
    forms, widths, sizes = images[:, FORM], images[:, WIDTH], np.zeros(len(images), np.int64)
    if (chosen := (forms == BASELINE) | (forms == PROGRESSIVE)).any():
        sizes += chosen * jpeg.memory_for(regions)
    if (chosen := forms == PROGRESSIVE).any():
        sizes += chosen * jpeg.memory_for_scans(regions, widths)
    if (chosen := forms == PNG).any():
        sizes += chosen * png.memory_for(regions, widths, images[:, LENGTH])
    if (chosen := forms == WEBP).any():
        sizes += chosen * webp.memory_for(regions, images[:, HEIGHT])
    return sizes


def scratch_bytes(images: Array, regions: Array) -> Array:
    """The most memory that decoding and turning each of these stored regions takes."""
    forms, whole = images[:, FORM], images[:, WIDTH] * images[:, HEIGHT]
    turning = 3 * regions[:, 2] * regions[:, 3] * (images[:, ORIENTATION] > 1)
    by_library = (forms == OTHER_FILE) * LIBRARY_BYTES_PER_PIXEL
    by_library += (forms == WEBP) * _WEBP_BYTES_PER_PIXEL
    sizes: Array = turning + by_library * whole + memory_needed(images, regions)
    return sizes


def scratch_for(images: Array, needed: Array) -> tuple[Array, Room]:
    """This thread's memory and Room, for any of these rows of a table and their `memory_needed`."""
    is_jpeg = (images[:, FORM] == BASELINE) | (images[:, FORM] == PROGRESSIVE)
    longest = images[:, LENGTH].max(initial=0, where=is_jpeg)
    return scratch(needed.max(initial=0)), room_for(longest)


# Takes a row of the table, a stored region, and scratch. Gives what `decode_baseline` gives.
_DECODER = types.UniTuple(types.int64, 2)(WORDS, WORDS, BYTES, ROOM)
_call_decoder = caller_of(_DECODER)


@kernel(_DECODER)
def _baseline(image: Array, region: Array, memory: Array, room: Room) -> tuple[int, int]:
    return jpeg.decode_baseline(file_of(image), marks_in(image), region, memory, room)


@kernel(_DECODER)
def _progressive(image: Array, region: Array, memory: Array, room: Room) -> tuple[int, int]:
    return jpeg.decode_progressive(file_of(image), region, memory, room)


@kernel(_DECODER)
def _png(image: Array, region: Array, memory: Array, room: Room) -> tuple[int, int]:
    return png.decode_png(file_of(image), region, memory)


@kernel(_DECODER)
def _webp(image: Array, region: Array, memory: Array, room: Room) -> tuple[int, int]:
    return webp.decode_webp(file_of(image), image[WIDTH], image[HEIGHT], region, memory)


DECODERS = {BASELINE: _baseline, PROGRESSIVE: _progressive, PNG: _png, WEBP: _webp}


def decoders_for(images: Array) -> Array:
    """By form, the address of the decoder that these rows of a table need.

    That of a JPEG is 0 while it is being compiled, which takes longest: see `decode_meanwhile`.
    """
    counts, addresses = np.bincount(images[:, FORM], minlength=FORMS), np.zeros(FORMS, np.int64)
    wait_for(*(DECODERS[form] for form in (PNG, WEBP) if counts[form]))
    for form, decoder in DECODERS.items():
        if counts[form] and decoder.is_ready():
            addresses[form] = decoder.address
    return addresses


@inner
def stored_pixels(
    image: Array, region: Array, decoders: Array, memory: Array, room: Room
) -> tuple[Array, int]:
    """A stored region and its pitch, which is 0 if its decoder is absent or declines it."""
    if image[FORM] == PIXELS:
        return pixels_of(image, region), image[LENGTH]
    if not decoders[image[FORM]]:
        return memory, 0
    start, pitch = _call_decoder(decoders[image[FORM]], (image, region, memory, room))
    return memory[max(start, 0) :], pitch


def decode_stored(images: Images, row: int, region: Array) -> Array:
    """Like those of the next four, its pixels hold until this thread next decodes."""
    pixels = decode_natively(images, row, region)
    return decode_declined(images, row, region) if pixels is None else pixels


def decode_natively(images: Images, row: int, region: Array) -> Array | None:
    """By compiled code, which declines what is unusual or damaged."""
    if (decoder := DECODERS.get(images.table[row, FORM])) is None:
        return None
    own = images.table[row, None]
    memory, room = scratch_for(own, memory_needed(own, region[None]))
    start, pitch = decoder(images.table[row], region, memory, room)
    shape = region[3], region[2], 3
    return np.ndarray(shape, np.uint8, memory, start, (pitch, 3, 1)) if start >= 0 else None


def decode_meanwhile(images: Images, row: int, region: Array) -> Array:
    """As `decode_stored`, while the image's decoder is being compiled."""
    whole = decode_sound_jpeg(images.file(row))
    # Decoders differ on a damaged file, so that one waits for Feedline's own.
    if whole is None or whole.shape[1::-1] != tuple(images.table[row, WIDTH : HEIGHT + 1]):
        return decode_stored(images, row, region)
    x, y, width, height = region.tolist()
    return whole[y : y + height, x : x + width]


def decode_declined(images: Images, row: int, region: Array) -> Array:
    width, height = images.table[row, WIDTH : HEIGHT + 1].tolist()
    return decode_by_library(images.file(row), (width, height), tuple(region.tolist()))


def decode_whole(images: Images, row: int) -> Array:
    """The upright image, in memory of its own."""
    return _upright_copy(images, row, decode_stored(images, row, _whole(images, row)))


def decode_to_keep(images: Images, row: int) -> Array | None:
    """As `decode_whole`. None if it is damaged, as a region might then decode to something else."""
    whole, is_compiled = _whole(images, row), decoders_for(images.table[row, None]).any()
    if (pixels := decode_natively(images, row, whole) if is_compiled else None) is None:
        is_jpeg = images.table[row, FORM] in (BASELINE, PROGRESSIVE)
        if is_jpeg and complaint_about(images.file(row)):
            return None
        try:
            pixels = decode_declined(images, row, whole)
        except BadImageError:
            return None
    return _upright_copy(images, row, pixels)


def _whole(images: Images, row: int) -> Array:
    return np.array([0, 0, *images.table[row, WIDTH : HEIGHT + 1]])


def _upright_copy(images: Images, row: int, stored: Array) -> Array:
    orientation, (height, width, _) = images.table[row, ORIENTATION], stored.shape
    if orientation == 1:
        return stored.copy()
    pixels = _turn(stored.flatten(), _whole(images, row), orientation)
    return pixels.reshape((width, height, 3) if orientation > 4 else stored.shape)


@compiled
def _turn(pixels: Array, whole: Array, orientation: int) -> Array:
    return turned(pixels, 3 * whole[2], whole, orientation)[0]
