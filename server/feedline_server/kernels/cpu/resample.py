"""Resizes an array of any number type and any channels, with Pillow's antialiased filters."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inner, lean


def resample(values: Array, width: int, height: int, is_cubic: bool) -> Array:
    """Takes and gives HWC of one type. Whole numbers are rounded, and clipped to their type."""
    if values.shape[:2] == (height, width):
        return values
    rows, columns, channels = values.shape
    source = np.ascontiguousarray(values, np.float32).reshape(rows, -1)
    made = np.empty((height, width, channels), np.float32)
    _resample(source if source.flags.writeable else source.copy(), columns, is_cubic, made)
    if values.dtype.kind == "f":
        return made.astype(values.dtype, copy=False)
    limits = np.iinfo(values.dtype)
    if values.dtype.itemsize > 2:  # As a float32, its largest value would be out of range.
        made = made.astype(np.float64)
    return np.rint(made, out=made).clip(limits.min, limits.max, out=made).astype(values.dtype)


@compiled
def _resample(source: Array, columns: int, is_cubic: bool, made: Array) -> None:
    height, width, channels = made.shape
    rows_from, row_weights = _taps(len(source), height, is_cubic)
    columns_from, column_weights = _taps(columns, width, is_cubic)
    line = np.empty(source.shape[1], np.float32)
    for y in range(height):
        for at in range(len(line)):
            line[at] = 0
        for tap in range(row_weights.shape[1]):
            weight, row = row_weights[y, tap], rows_from[y] + tap
            if weight != 0:  # So that a NaN spreads no further than its weight does.
                for at in range(len(line)):
                    line[at] += weight * source[row, at]
        for x in range(width):
            for channel in range(channels):
                total, at = np.float32(0), columns_from[x] * channels + channel
                for tap in range(column_weights.shape[1]):
                    if column_weights[x, tap] != 0:
                        total += column_weights[x, tap] * line[np.uintp(at + tap * channels)]
                made[y, x, channel] = total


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
