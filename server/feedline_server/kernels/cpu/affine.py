"""Takes an image or a raster through a map, with no antialiasing, as torchvision does.

`_neighbours` and `_four_taps` decide which pixels are blended, and by what weights. An RGB image
then has its three channels in one vector, and a raster has a loop over any number of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inlined, inner, lean
from feedline_server.jit.native import copy
from feedline_server.kernels.cpu.vectors import add, load_pixel, scale, store_levels, weigh_four
from feedline_server.kernels.step import (
    FADES,
    FILL,
    FILTER,
    HAS_HARD_EDGE,
    INVERSE,
    IS_PROJECTIVE,
    LOOKUP,
    MADE_AT,
    MADE_SIZE,
    SIZE,
)
from feedline_server.transforms.affine import FAR, HORIZON, PLACES
from feedline_server.transforms.filters import BICUBIC, BILINEAR

_F, _U = np.float32, np.uintp
_ONE = 1 << PLACES


@inner
def room_for_pixels(count: int) -> Array:
    """With spare bytes after it, as a pixel is loaded and stored as four, and four as 16."""
    return np.empty(3 * count + 4, np.uint8)[:-4]


@inner
def map_image(pixels: Array, step: Array) -> Array:
    """`pixels` must be from `room_for_pixels`, as the result is."""
    width, height, across, down = step[SIZE], step[SIZE + 1], step[MADE_SIZE], step[MADE_SIZE + 1]
    out, fill = room_for_pixels(across * down), room_for_pixels(1)
    for channel in range(3):
        fill[channel] = step[FILL + channel]
    xs, ys = np.empty(across, np.int64), np.empty(across, np.int64)
    fades, is_hard = step[FADES] != 0, step[HAS_HARD_EDGE] != 0
    for row in range(down):
        _find_places(step, row, xs, ys)
        start = 3 * row * across
        if step[FILTER] == BILINEAR:
            for n in range(across):
                _blend(
                    pixels, width, height, xs[n], ys[n], fill, fades, is_hard, out, start + 3 * n
                )
        elif step[FILTER] == BICUBIC:
            for n in range(across):
                _blend_cubic(pixels, width, height, xs[n], ys[n], fill, out, start + 3 * n)
        else:
            for n in range(across):
                if _is_inside(xs[n], ys[n], width, height):
                    pick = (ys[n] >> PLACES) * width + (xs[n] >> PLACES)
                    copy(out, start + 3 * n, pixels, 3 * pick, 3)
                else:
                    copy(out, start + 3 * n, fill, 0, 3)
    return out


@lean
def _find_places(step: Array, row: int, xs: Array, ys: Array) -> None:
    """Where a row's centres came from, as `affine.looked_up` and `affine.projected_back` say."""
    lookup, inverse = step[LOOKUP:], step[INVERSE:MADE_AT].view(np.float64)
    x, y = lookup[1] * row + lookup[2], lookup[4] * row + lookup[5]
    if not step[IS_PROJECTIVE]:
        step_x, step_y = lookup[0], lookup[3]
        for n in range(len(xs)):
            xs[n], ys[n] = x + step_x * n, y + step_y * n
        return
    left, down = step[MADE_AT] + 0.5, step[MADE_AT + 1] + row + 0.5
    a, b = inverse[0], inverse[1] * down + inverse[2]
    c, d = inverse[3], inverse[4] * down + inverse[5]
    e, f = inverse[6], inverse[7] * down + inverse[8]
    for n in range(len(xs)):
        across = left + n
        depth = e * across + f
        share = 1 / depth
        xs[n] = x + _whole((a * across + b) * share if depth > HORIZON else FAR)
        ys[n] = y + _whole((c * across + d) * share if depth > HORIZON else FAR)


@inlined
def _whole(place: float) -> int:
    place = place if place < FAR else FAR
    return int((place if place > -FAR else -FAR) * _ONE)


@inlined
def _blend(
    pixels: Array,
    width: int,
    height: int,
    x: int,
    y: int,
    fill: Array,
    fades: bool,
    is_hard: bool,
    out: Array,
    at: int,
) -> None:
    if _is_outside(x, y, width, height):
        copy(out, at, fill, 0, 3)
        return
    (left, right, top, bottom), weights, is_on_edge = _neighbours(x, y, width, height, is_hard, _F)
    if is_on_edge and is_hard and not _is_inside(x, y, width, height):
        copy(out, at, fill, 0, 3)
        return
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
    if is_on_edge and fades and not is_hard:
        inside = (to_left + to_right) * (to_top + to_bottom)
        made = add(scale(made, inside), scale(load_pixel(fill, 0), _F(1) - inside))
    store_levels(out, at, made)


@inlined
def _blend_cubic(
    pixels: Array, width: int, height: int, x: int, y: int, fill: Array, out: Array, at: int
) -> None:
    if not _is_inside(x, y, width, height):
        copy(out, at, fill, 0, 3)
        return
    (left, across), (top, down) = _four_taps(x, _F), _four_taps(y, _F)
    if 0 <= left <= width - 4 and 0 <= top <= height - 4:
        made = weigh_four(pixels, 3 * (top * width + left), 3 * width, across, down)
    else:
        # In the same order, so that the edge of a part of the image changes no rounding.
        made = nothing = scale(load_pixel(fill, 0), _F(0))
        for column in range(4):
            line = nothing
            for row in range(4):
                pick = _within(top + row, height) * width + _within(left + column, width)
                line = add(line, scale(load_pixel(pixels, 3 * pick), down[row]))
            made = add(made, scale(line, across[column]))
    store_levels(out, at, made)


@compiled
def blend_raster(values: Array, step: Array, fill: Array, out: Array) -> None:
    """`values` and `out` are HWC, of one type of float. `fill` has a value for each channel."""
    height, width, channels = values.shape
    real = values.dtype.type
    xs, ys = np.empty(out.shape[1], np.int64), np.empty(out.shape[1], np.int64)
    for row, column in np.ndindex(out.shape[:2]):
        if column == 0:
            _find_places(step, row, xs, ys)
        x, y, made = int(xs[column]), int(ys[column]), out[row, column]
        is_hard = step[HAS_HARD_EDGE] != 0
        is_outside = not _is_inside(x, y, width, height) and (
            is_hard or _is_outside(x, y, width, height)
        )
        for channel in range(channels):
            made[channel] = fill[channel] if is_outside else 0
        if is_outside:
            continue
        if step[FILTER] == BICUBIC:
            (left, along_x), (top, along_y) = _four_taps(x, real), _four_taps(y, real)
            for tap in range(16):
                taken = values[_within(top + tap // 4, height), _within(left + tap % 4, width)]
                _add_weighed(made, taken, along_x[tap % 4] * along_y[tap // 4])
            continue
        places, weights, is_on_edge = _neighbours(x, y, width, height, is_hard, real)
        for corner in range(4):
            across, down = corner % 2, 2 + corner // 2
            taken = values[places[down], places[across]]
            _add_weighed(made, taken, weights[across] * weights[down])
        inside = (weights[0] + weights[1]) * (weights[2] + weights[3])
        # A fill of NaN must not reach a pixel whose weights fall short of 1 only by rounding.
        if is_on_edge and step[FADES] and inside < 1 - 1e-6:
            for channel in range(channels):
                made[channel] = made[channel] * inside + fill[channel] * (1 - inside)


@inlined
def _add_weighed(made: Array, taken: Array, weight: Any) -> None:
    if weight != 0:  # So that a NaN spreads no further than its weight does.
        for channel in range(len(made)):
            made[channel] += weight * taken[channel]


@inlined
def _within(index: int, size: int) -> int:
    return min(max(index, 0), size - 1)


@inlined
def _four_taps(place: int, real: Any) -> tuple[int, Any]:
    """The first of four pixels along an axis, and the weights that Pillow's turns give them."""
    place -= _ONE // 2
    past = real(place & _ONE - 1) * real(1 / _ONE)
    short = real(1) - past
    before, after = past * short * short, past * past * short
    return (place >> PLACES) - 1, (-before, short + before, past + after, -after)


@inlined
def _is_inside(x: int, y: int, width: int, height: int) -> bool:
    return bool(_U(x >> PLACES) < _U(width) and _U(y >> PLACES) < _U(height))


@inlined
def _is_outside(x: int, y: int, width: int, height: int) -> bool:
    """Whether none of the four pixels around this point is in the picture."""
    right, bottom = x + _ONE // 2 >> PLACES, y + _ONE // 2 >> PLACES
    return bool(_U(right) > _U(width) or _U(bottom) > _U(height))


@inlined
def _neighbours(
    x: int, y: int, width: int, height: int, is_hard: bool, real: Any
) -> tuple[Any, Any, bool]:
    """The columns and rows around a point, their weights, and whether one is past the edge.

    The nearest one in the picture stands for such a one, and has weight only if the edge is hard.
    """
    x, y = x - _ONE // 2, y - _ONE // 2  # From the first pixel's centre.
    left, top = x >> PLACES, y >> PLACES
    right, bottom = left + 1, top + 1
    to_right, to_bottom = real(x & _ONE - 1) * real(1 / _ONE), real(y & _ONE - 1) * real(1 / _ONE)
    to_left, to_top = real(1) - to_right, real(1) - to_bottom
    is_on_edge = bool(_U(left) >= _U(width - 1) or _U(top) >= _U(height - 1))
    if is_on_edge:
        if not is_hard:
            to_left, to_right = to_left * real(left >= 0), to_right * real(right < width)
            to_top, to_bottom = to_top * real(top >= 0), to_bottom * real(bottom < height)
        left, right = max(left, 0), min(right, width - 1)
        top, bottom = max(top, 0), min(bottom, height - 1)
    return (left, right, top, bottom), (to_left, to_right, to_top, to_bottom), is_on_edge
