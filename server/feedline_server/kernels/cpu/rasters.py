"""Resizes and turns an array of any number type and any channels, with an image's own weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled
from feedline_server.kernels.cpu.affine import blend_raster
from feedline_server.kernels.cpu.kernel import taps_of
from feedline_server.kernels.step import Step
from feedline_server.kernels.warp import COLUMNS, FILTER, SCALED_SIZE, SOURCE_SIZE, WINDOW_SIZE
from feedline_server.transforms import filters
from feedline_server.transforms.base import Affine

# Nearest pixels are taken in strips of about this many values, so that indices take little memory.
_VALUES_AT_ONCE = 1 << 17


def resample(values: Array, width: int, height: int, kind: int) -> Array:
    """Takes and gives HWC of one type. Whole numbers are rounded, and clipped to their type."""
    if values.shape[:2] == (height, width):
        return values
    if kind >= filters.NEAREST:
        # By way of the indices, as a float32 cannot hold every value.
        for axis, size in enumerate((height, width)):
            indices = np.arange(values.shape[axis], dtype=np.float32).reshape(-1, 1, 1)
            picks = _resample_and_transpose(indices, size, kind)
            values = values.take(picks.ravel().astype(np.intp), axis)
        return values
    made = values.astype(np.float32, order="C")
    for size in (height, width):
        made = _resample_and_transpose(made, size, kind)
    return _as_type(made, values.dtype)


def _as_type(made: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return made.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    if dtype.itemsize > 2:  # As a float32, its largest value would be out of range.
        made = made.astype(np.float64, copy=False)
    return np.rint(made, out=made).clip(limits.min, limits.max, out=made).astype(dtype)


@compiled
def _resample_and_transpose(source: Array, size: int, kind: int) -> Array:
    """Resizes the first axis, and swaps it with the second. So both passes sum whole rows."""
    rows, columns, channels = source.shape
    warp, region = np.zeros(COLUMNS, np.int64), np.array([0, 0, rows, 0])
    warp[SOURCE_SIZE], warp[SCALED_SIZE], warp[WINDOW_SIZE] = rows, size, size
    warp[FILTER] = kind
    firsts, _, weights = taps_of(warp, region, 0)
    lines, line = source.reshape(rows, -1), np.empty(columns * channels, np.float32)
    made = np.empty((columns, size, channels), np.float32)
    flat = made.reshape(-1)
    for index in range(size):
        for at in range(len(line)):
            line[at] = 0
        for tap in range(len(weights)):
            weight = weights[tap, index]
            if weight != 0:  # So that a NaN spreads no further than its weight does.
                taken = lines[firsts[index] + tap]
                for at in range(len(line)):
                    line[at] += weight * taken[at]
        for column in range(columns):
            to, start = (column * size + index) * channels, column * channels
            for channel in range(channels):
                flat[np.uintp(to + channel)] = line[np.uintp(start + channel)]
    return made


def map_raster(values: Array, transform: Affine, row: int, fill: Array) -> Array:
    """Takes and gives HWC of one type."""
    (width, height), channels = transform.after[row].tolist(), values.shape[2]
    if transform.filters[row] != filters.NEAREST:
        real = np.result_type(values, np.float32)
        step = Step(transform.of_rows(np.array([row])), transform.before[row, None]).table[0]
        out, fill = np.empty((height, width, channels), real), np.full(channels, fill, real)
        floats = np.require(values, real, ("C", "W"))  # So that one compiled form serves.
        blend_raster(floats, step, fill, out)
        return _as_type(out, values.dtype)
    pixels, out = values.reshape(-1, channels), np.empty((height, width, channels), values.dtype)
    rows = max(1, _VALUES_AT_ONCE // out[0].size)
    for top in range(0, height, rows):
        down = np.arange(top, min(top + rows, height))[:, None]
        x, y, inside = transform.source_pixels(row, np.arange(width), down)
        taken = pixels.take((y * values.shape[1] + x) * inside, axis=0)
        out[top : top + rows] = np.where(inside[..., None], taken, fill.astype(values.dtype))
    return out
