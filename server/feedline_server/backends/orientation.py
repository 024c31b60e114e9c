"""EXIF orientation. Decoders never apply it, so that it is the same on every path."""

from __future__ import annotations

from feedline_server.backends.headers import Encoded

# x, y, width and height.
Region = tuple[int, int, int, int]

# The orientations whose stored image is mirrored along x, and along y. 5 to 8 are transposed.
_MIRRORED_X, _MIRRORED_Y = (2, 3, 7, 8), (3, 4, 6, 7)


def stored_region(image: Encoded, upright: Region) -> Region:
    x, y, width, height = upright
    if image.orientation > 4:
        x, y, width, height = y, x, height, width
    if image.orientation in _MIRRORED_X:
        x = image.width - x - width
    if image.orientation in _MIRRORED_Y:
        y = image.height - y - height
    return x, y, width, height


def upright_steps(orientation: int, width: int, height: int, pitch: int) -> tuple[int, int, int]:
    """How to walk a stored RGB region upright: the first byte, and the steps along x and y."""
    start, step_x, step_y = 0, 3, pitch
    if orientation in _MIRRORED_X:
        start, step_x = start + (width - 1) * 3, -3
    if orientation in _MIRRORED_Y:
        start, step_y = start + (height - 1) * pitch, -pitch
    return (start, step_y, step_x) if orientation > 4 else (start, step_x, step_y)
