"""Resizes and turns an array of any number type and any channels."""

from __future__ import annotations

import itertools

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inner, lean
from feedline_server.transforms import affine
from feedline_server.transforms.base import Affine


def resample(values: Array, width: int, height: int, is_cubic: bool) -> Array:
    """Takes and gives HWC of one type. Whole numbers are rounded, and clipped to their type."""
    if values.shape[:2] == (height, width):
        return values
    made = values.astype(np.float32, order="C")
    for size in (height, width):
        made = _resample_and_transpose(made, size, is_cubic)
    if values.dtype.kind == "f":
        return made.astype(values.dtype, copy=False)
    limits = np.iinfo(values.dtype)
    if values.dtype.itemsize > 2:  # As a float32, its largest value would be out of range.
        made = made.astype(np.float64)
    return np.rint(made, out=made).clip(limits.min, limits.max, out=made).astype(values.dtype)


@compiled
def _resample_and_transpose(source: Array, size: int, is_cubic: bool) -> Array:
    """Resizes the first axis, and swaps it with the second. So both passes sum whole rows."""
    rows, columns, channels = source.shape
    firsts, weights = _taps(rows, size, is_cubic)
    lines, line = source.reshape(rows, -1), np.empty(columns * channels, np.float32)
    made = np.empty((columns, size, channels), np.float32)
    flat = made.reshape(-1)
    for index in range(size):
        for at in range(len(line)):
            line[at] = 0
        for tap in range(weights.shape[1]):
            weight = weights[index, tap]
            if weight != 0:  # So that a NaN spreads no further than its weight does.
                taken = lines[firsts[index] + tap]
                for at in range(len(line)):
                    line[at] += weight * taken[at]
        for column in range(columns):
            to, start = (column * size + index) * channels, column * channels
            for channel in range(channels):
                flat[np.uintp(to + channel)] = line[np.uintp(start + channel)]
    return made


@inner
def _taps(before: int, after: int, is_cubic: bool) -> tuple[Array, Array]:
    """For each output index: the first input index, and the weights from there on."""
    scale = before / after
    stretch = max(scale, 1.0)
    reach = stretch * (2 if is_cubic else 1)
    firsts = np.empty(after, np.int64)
    weights = np.zeros((after, int(2 * reach) + 2), np.float32)
    for index in range(after):
        centre, total = (index + 0.5) * scale, 0.0
        firsts[index] = first = max(int(centre - reach + 0.5), 0)
        count = min(int(centre + reach + 0.5), before) - first
        for tap in range(count):
            total += _filter((first + tap + 0.5 - centre) / stretch, is_cubic)
        for tap in range(count):
            weights[index, tap] = _filter((first + tap + 0.5 - centre) / stretch, is_cubic) / total
    return firsts, weights


@lean
def _filter(offset: float, is_cubic: bool) -> float:
    x = abs(offset)
    if not is_cubic:
        return max(1 - x, 0.0)
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return -0.5 * (((x - 5) * x + 8) * x - 4) if x < 2 else 0.0


_ONE = 1 << affine.PLACES
# It makes strips of about this many values, so that its indices and weights take little memory.
_VALUES_AT_ONCE = 1 << 17


def map_raster(values: Array, transform: Affine, row: int, fill: Array) -> Array:
    """Takes and gives HWC of one type. It samples as an image's kernel does."""
    width, height = transform.after[row].tolist()
    values, out = (
        np.ascontiguousarray(values),
        np.empty((height, width, values.shape[2]), values.dtype),
    )
    rows = max(1, _VALUES_AT_ONCE // out[0].size)
    for top in range(0, height, rows):
        down = np.arange(top, min(top + rows, height))[:, None]
        if transform.is_bilinear:
            x, y = affine.looked_up(transform.maps[row], np.arange(width), down)
            out[top : top + rows] = _blended(values, x - _ONE // 2, y - _ONE // 2, transform, fill)
        else:
            taken, inside = _taken(
                values, *transform.source_pixels(row, np.arange(width), down)[:2]
            )
            out[top : top + rows] = np.where(inside, taken, fill.astype(values.dtype))
    return out


def _taken(values: Array, x: Array, y: Array) -> tuple[Array, Array]:
    height, width, channels = values.shape
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return values.reshape(-1, channels).take((y * width + x) * inside, axis=0), inside[..., None]


def _blended(values: Array, x: Array, y: Array, transform: Affine, fill: Array) -> Array:
    real = np.result_type(values, np.float32)
    across, down = (((each & _ONE - 1) / _ONE).astype(real)[..., None] for each in (x, y))
    made, covered = np.zeros((*x.shape, values.shape[2]), real), np.zeros_like(across)
    for right, lower in itertools.product(range(2), repeat=2):
        taken, inside = _taken(values, (x >> affine.PLACES) + right, (y >> affine.PLACES) + lower)
        weights = (across if right else 1 - across) * (down if lower else 1 - down) * inside
        # So that a NaN spreads no further than its weight does.
        made += np.where(weights > 0, taken, 0) * weights
        covered += weights
    if transform.fill is not None:
        made = np.where(
            covered < 1 - 1e-6, made * covered + fill.astype(real) * (1 - covered), made
        )
    if values.dtype.kind == "f":
        return made
    limits = np.iinfo(values.dtype)
    rounded: Array = np.rint(made).clip(limits.min, limits.max)
    return rounded
