"""Takes an image or a raster through an affine map, with no antialiasing, as torchvision does.

`_neighbours` decides which pixels are blended, and by what weights. An RGB image then has its three
channels in one vector, and a raster has a loop over any number of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inlined, inner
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
                _blend(pixels, width, height, x, y, fill, fades, out, at)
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
    if _is_outside(x, y, width, height):
        copy(out, at, fill, 0, 3)
        return
    (left, right, top, bottom), weights, is_on_edge = _neighbours(x, y, width, height, _F)
    to_left, to_right, to_top, to_bottom = weights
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


@compiled
def blend_raster(values: Array, lookup: Array, fill: Array, fades: bool, out: Array) -> None:
    """`values` and `out` are HWC, of one type of float. `fill` has a value for each channel."""
    height, width, channels = values.shape
    real = values.dtype.type
    for row, column in np.ndindex(out.shape[:2]):
        x = lookup[0, 0] * column + lookup[0, 1] * row + lookup[0, 2]
        y = lookup[1, 0] * column + lookup[1, 1] * row + lookup[1, 2]
        made, is_outside = out[row, column], _is_outside(x, y, width, height)
        for channel in range(channels):
            made[channel] = fill[channel] if is_outside else 0
        if is_outside:
            continue
        places, weights, is_on_edge = _neighbours(x, y, width, height, real)
        for corner in range(4):
            across, down = corner % 2, 2 + corner // 2
            weight = weights[across] * weights[down]
            if weight != 0:  # So that a NaN spreads no further than its weight does.
                taken = values[places[down], places[across]]
                for channel in range(channels):
                    made[channel] += weight * taken[channel]
        inside = (weights[0] + weights[1]) * (weights[2] + weights[3])
        # A fill of NaN must not reach a pixel whose weights fall short of 1 only by rounding.
        if is_on_edge and fades and inside < 1 - 1e-6:
            for channel in range(channels):
                made[channel] = made[channel] * inside + fill[channel] * (1 - inside)


@inlined
def _is_outside(x: int, y: int, width: int, height: int) -> bool:
    """Whether none of the four pixels around this point is in the picture."""
    right, bottom = x + _ONE // 2 >> PLACES, y + _ONE // 2 >> PLACES
    return bool(_U(right) > _U(width) or _U(bottom) > _U(height))


@inlined
def _neighbours(x: int, y: int, width: int, height: int, real: Any) -> tuple[Any, Any, bool]:
    """The columns and rows around a point, their weights, and whether one is past the edge.

    Such a one has no weight, and the nearest one in the picture stands for it.
    """
    x, y = x - _ONE // 2, y - _ONE // 2  # From the first pixel's centre.
    left, top = x >> PLACES, y >> PLACES
    right, bottom = left + 1, top + 1
    to_right, to_bottom = real(x & _ONE - 1) * real(1 / _ONE), real(y & _ONE - 1) * real(1 / _ONE)
    to_left, to_top = real(1) - to_right, real(1) - to_bottom
    is_on_edge = bool(_U(left) >= _U(width - 1) or _U(top) >= _U(height - 1))
    if is_on_edge:
        to_left, to_right = to_left * real(left >= 0), to_right * real(right < width)
        to_top, to_bottom = to_top * real(top >= 0), to_bottom * real(bottom < height)
        left, right = max(left, 0), min(right, width - 1)
        top, bottom = max(top, 0), min(bottom, height - 1)
    return (left, right, top, bottom), (to_left, to_right, to_top, to_bottom), is_on_edge
