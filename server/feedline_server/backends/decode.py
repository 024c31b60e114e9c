"""Decodes a region of any image on the CPU, to RGB."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.backends.headers import BadImageError, Encoded
from feedline_server.backends.jpeg.decoder import decode_region
from feedline_server.backends.libraries import complaint_about, decode_by_library
from feedline_server.backends.orientation import Region, stored_region, upright_steps


def decode_around(image: Encoded, region: Region) -> tuple[Array, int, int]:
    """Upright pixels that hold a region of the upright image, and its corner in them.

    Like those of the next two, they hold until this thread's next call.
    """
    if image.orientation == 1:
        return _around_stored(image, region)
    return _turned(decode_stored(image, stored_region(image, region)), image.orientation), 0, 0


def decode_upright(image: Encoded, region: Region) -> Array:
    pixels, x, y = decode_around(image, region)
    return pixels[y : y + region[3], x : x + region[2]]


def decode_stored(image: Encoded, region: Region) -> Array:
    pixels, x, y = _around_stored(image, region)
    return pixels[y : y + region[3], x : x + region[2]]


def _around_stored(image: Encoded, region: Region) -> tuple[Array, int, int]:
    """Every way to a region gives the same pixels."""
    if isinstance(image.data, np.ndarray):
        return image.data, *region[:2]
    if image.is_plain_jpeg and (rows := decode_region(image.data, region, image.marks)):
        return *rows, 0
    return decode_by_library(image, region)


def decode_to_keep(image: Encoded) -> Array | None:
    """The whole upright image, in memory of its own. None if it is damaged, as a region of it
    might then decode to something else."""
    whole = (0, 0, image.width, image.height)
    if image.is_plain_jpeg and (rows := decode_region(image.data, whole, None)):
        pixels = rows[0][:, : image.width]
    elif image.is_plain_jpeg and not image.is_progressive and complaint_about(image.data):
        return None
    else:
        try:
            pixels = decode_stored(image, whole)
        except BadImageError:
            return None
    return pixels.copy() if image.orientation == 1 else _turned(pixels, image.orientation)


def _turned(pixels: Array, orientation: int) -> Array:
    height, width, _ = pixels.shape
    start, step_x, step_y = upright_steps(orientation, width, height, 3 * width)
    shape = (width, height) if orientation > 4 else (height, width)
    # As items of three bytes, which NumPy copies several times faster than three items.
    turned = np.ndarray(shape, "V3", np.ascontiguousarray(pixels), start, (step_y, step_x))
    return turned.copy().view(np.uint8).reshape(*shape, 3)
