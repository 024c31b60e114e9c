"""Decodes regions of a batch's images on the CPU. Every way to a region gives the same pixels."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.images import (
    BASELINE,
    FORM,
    HEIGHT,
    LENGTH,
    ORIENTATION,
    PIXELS,
    WIDTH,
    Images,
    file_of,
    marks_in,
    pixels_of,
)
from feedline_server.codecs.jpeg.decoder import decode_region, memory_for
from feedline_server.codecs.jpeg.opening import Room, room_for
from feedline_server.codecs.libraries import (
    BadImageError,
    complaint_about,
    decode_by_library,
    scratch,
)
from feedline_server.codecs.orientation import turned
from feedline_server.jit.compiled import compiled, inner

# Pillow keeps 4 bytes for a pixel, of the image, its crop and their conversion, and then copies.
LIBRARY_BYTES_PER_PIXEL = 16


def scratch_bytes(images: Array, regions: Array) -> Array:
    """The most memory that decoding and turning each of these stored regions takes."""
    form, whole = images[:, FORM], images[:, WIDTH] * images[:, HEIGHT]
    turning = 3 * regions[:, 2] * regions[:, 3] * (images[:, ORIENTATION] > 1)
    by_library = np.where(form == PIXELS, 0, LIBRARY_BYTES_PER_PIXEL * whole)
    sizes: Array = turning + np.where(form == BASELINE, memory_for(regions), by_library)
    return sizes


def scratch_for(images: Array, regions: Array) -> tuple[Array, ...]:
    """This thread's memory and Room, enough for any of these rows of a table."""
    is_baseline = images[:, FORM] == BASELINE
    memory = scratch(memory_for(regions).max(initial=0, where=is_baseline))
    return memory, *room_for(images[:, LENGTH].max(initial=0, where=is_baseline))


@inner
def stored_pixels(image: Array, region: Array, memory: Array, room: Room) -> tuple[Array, int]:
    """A stored region and its pitch, which is 0 if only a library can decode it."""
    if image[FORM] == PIXELS:
        return pixels_of(image, region), image[LENGTH]
    if image[FORM] != BASELINE:
        return memory, 0
    start, pitch = decode_region(file_of(image), marks_in(image), region, memory, room)
    return memory[max(start, 0) :], pitch


def decode_stored(images: Images, row: int, region: Array) -> Array:
    """Like those of the next two, its pixels hold until this thread next decodes."""
    pixels = decode_natively(images, row, region)
    return decode_declined(images, row, region) if pixels is None else pixels


def decode_natively(images: Images, row: int, region: Array) -> Array | None:
    """By Feedline's own decoder, which declines what is unusual or damaged."""
    if images.table[row, FORM] != BASELINE:
        return None
    memory, *room = scratch_for(images.table[row, None], region[None])
    start, pitch = _decode_one(images.table[row], region, memory, *room)
    shape = region[3], region[2], 3
    return np.ndarray(shape, np.uint8, memory, start, (pitch, 3, 1)) if start >= 0 else None


def decode_declined(images: Images, row: int, region: Array) -> Array:
    width, height = images.table[row, WIDTH : HEIGHT + 1].tolist()
    return decode_by_library(images.file(row), (width, height), tuple(region.tolist()))


def decode_whole(images: Images, row: int) -> Array:
    """The upright image, in memory of its own."""
    return _upright_copy(images, row, decode_stored(images, row, _whole(images, row)))


def decode_to_keep(images: Images, row: int) -> Array | None:
    """As `decode_whole`. None if it is damaged, as a region might then decode to something else."""
    whole = _whole(images, row)
    if (pixels := decode_natively(images, row, whole)) is None:
        if images.table[row, FORM] == BASELINE and complaint_about(images.file(row)):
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
def _decode_one(image: Array, region: Array, memory: Array, *room: Array) -> tuple[int, int]:
    return decode_region(file_of(image), marks_in(image), region, memory, Room(*room))


@compiled
def _turn(pixels: Array, whole: Array, orientation: int) -> Array:
    return turned(pixels, 3 * whole[2], whole, orientation)[0]
