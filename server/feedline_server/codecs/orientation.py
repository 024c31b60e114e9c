"""EXIF orientation. Decoders never apply it, so that it is the same on every path."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.images import HEIGHT, ORIENTATION, WIDTH, Images
from feedline_server.jit.compiled import inner, lean

# By orientation, whether the stored image is mirrored along x and along y. 5 to 8 are transposed.
_MIRRORED = np.array([[n in (2, 3, 7, 8), n in (3, 4, 6, 7)] for n in range(9)])


def stored_regions(images: Images, upright: Array) -> Array:
    """Each region is x, y, width and height."""
    orientations = images.table[:, ORIENTATION].clip(0)
    regions = np.where(orientations[:, None] > 4, upright[:, [1, 0, 3, 2]], upright).copy("C")
    opposite = images.table[:, WIDTH : HEIGHT + 1] - regions[:, :2] - regions[:, 2:]
    np.copyto(regions[:, :2], opposite, where=_MIRRORED[orientations])
    return regions


@lean
def upright_steps(orientation: int, region: Array, pitch: int) -> tuple[int, int, int]:
    """How to walk a stored RGB region upright: the first byte, and the steps along x and y."""
    start, step_x, step_y = 0, 3, pitch
    if _MIRRORED[orientation, 0]:
        start, step_x = start + (region[2] - 1) * 3, -3
    if _MIRRORED[orientation, 1]:
        start, step_y = start + (region[3] - 1) * pitch, -pitch
    return (start, step_y, step_x) if orientation > 4 else (start, step_x, step_y)


@inner
def turned(pixels: Array, pitch: int, region: Array, orientation: int) -> tuple[Array, int]:
    """A stored region's upright pixels, and their pitch."""
    if orientation == 1:
        return pixels, pitch
    start, step_x, step_y = upright_steps(orientation, region, pitch)
    width, height = (region[3], region[2]) if orientation > 4 else (region[2], region[3])
    out = np.empty(3 * width * height, np.uint8)
    for y in range(height):
        for x in range(width):
            to, at = 3 * (y * width + x), start + y * step_y + x * step_x
            for channel in range(3):
                out[np.uintp(to + channel)] = pixels[np.uintp(at + channel)]
    return out, 3 * width
