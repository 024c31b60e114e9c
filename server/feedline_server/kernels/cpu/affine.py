"""Takes an RGB image through an affine map, with no antialiasing, as torchvision does."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import inlined, inner
from feedline_server.jit.native import copy
from feedline_server.kernels.cpu.vectors import add, load_pixel, scale, store_pixel
from feedline_server.kernels.step import FADES, FILL, IS_BILINEAR, LOOKUP, MADE_SIZE, SIZE
from feedline_server.transforms.affine import PLACES

_F, _U = np.float32, np.uintp
_ONE = 1 << PLACES


@inner
def room_for_pixels(count: int) -> Array:
    """With a spare byte after it, as a pixel is loaded and stored as four."""
    return np.empty(3 * count + 1, np.uint8)[:-1]


@inner
def map_image(pixels: Array, step: Array) -> Array:
    """`pixels` must be from `room_for_pixels`, as the result is."""
    width, height, across, down = step[SIZE], step[SIZE + 1], step[MADE_SIZE], step[MADE_SIZE + 1]
    out, fill, lookup = room_for_pixels(across * down), room_for_pixels(1), step[LOOKUP:]
    for channel in range(3):
        fill[channel] = step[FILL + channel]
    step_x, step_y, fades = lookup[0], lookup[3], step[FADES] != 0
    for row in range(down):
        x, y = lookup[1] * row + lookup[2], lookup[4] * row + lookup[5]
        places = range(3 * row * across, 3 * (row + 1) * across, 3)
        if step[IS_BILINEAR]:
            for at in places:
                _blend(pixels, width, height, x - _ONE // 2, y - _ONE // 2, fill, fades, out, at)
                x, y = x + step_x, y + step_y
            continue
        for at in places:
            if _U(x >> PLACES) < _U(width) and _U(y >> PLACES) < _U(height):
                copy(out, at, pixels, 3 * ((y >> PLACES) * width + (x >> PLACES)), 3)
            else:
                copy(out, at, fill, 0, 3)
            x, y = x + step_x, y + step_y
    return out


@inlined
def _blend(
    pixels: Array,
    width: int,
    height: int,
    x: int,
    y: int,
    fill: Array,
    fades: bool,
    out: Array,
    at: int,
) -> None:
    """`x` and `y` count from the first pixel's centre."""
    left, top = x >> PLACES, y >> PLACES
    if _U(left + 1) > _U(width) or _U(top + 1) > _U(height):
        copy(out, at, fill, 0, 3)
        return
    right, bottom = left + 1, top + 1
    to_right, to_bottom = _F(x & _ONE - 1) * _F(1 / _ONE), _F(y & _ONE - 1) * _F(1 / _ONE)
    to_left, to_top = _F(1) - to_right, _F(1) - to_bottom
    is_on_edge = _U(left) >= _U(width - 1) or _U(top) >= _U(height - 1)
    if is_on_edge:
        to_left, to_right = to_left * _F(left >= 0), to_right * _F(right < width)
        to_top, to_bottom = to_top * _F(top >= 0), to_bottom * _F(bottom < height)
        left, right = max(left, 0), min(right, width - 1)
        top, bottom = max(top, 0), min(bottom, height - 1)
    upper = add(
        scale(load_pixel(pixels, 3 * (top * width + left)), to_left),
        scale(load_pixel(pixels, 3 * (top * width + right)), to_right),
    )
    lower = add(
        scale(load_pixel(pixels, 3 * (bottom * width + left)), to_left),
        scale(load_pixel(pixels, 3 * (bottom * width + right)), to_right),
    )
    made = add(scale(upper, to_top), scale(lower, to_bottom))
    if is_on_edge and fades:
        inside = (to_left + to_right) * (to_top + to_bottom)
        made = add(scale(made, inside), scale(load_pixel(fill, 0), _F(1) - inside))
    store_pixel(out, at, made)
