"""The changes that give each level by that level alone. A run of them fills one table.

The table has 256 entries for each channel. The arithmetic is torchvision's for uint8.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import inlined, inner, lean, signed
from feedline_server.kernels import changes
from feedline_server.kernels.cpu.colour_ops import grey_of, level_of
from feedline_server.kernels.step import BEGINS_TABLE, CHANGE, ENDS_TABLE

_F, _U = np.float32, np.uintp
TABLE_SIZE = 3 * 256


@inner
def change_levels(pixels: Array, step: Array, amount: float, table: Array) -> None:
    """The pixels change only with the last step of a run. Until then `table` stands for that."""
    change, is_alone = step[CHANGE], step[BEGINS_TABLE] and step[ENDS_TABLE]
    for entry in range(TABLE_SIZE if step[BEGINS_TABLE] else 0):
        table[entry] = entry & 255
    if change in (changes.AUTOCONTRAST, changes.EQUALIZE):
        counts = _counts_of(pixels, table)
        for first in range(0, TABLE_SIZE, 256):
            own, counted = table[first : first + 256], counts[first : first + 256]
            if change == changes.EQUALIZE:
                _equalize(own, counted, len(pixels) // 3)
            else:
                _stretch(own, counted)
    else:
        mean = (
            _mean_grey(pixels, table, step[BEGINS_TABLE]) if change == changes.CONTRAST else _F(0)
        )
        # One step alone is sooner calculated, many levels at a time, than looked up.
        _calculate(pixels if is_alone else table, change, amount, mean)
        if is_alone:
            return
    for pixel in range(len(pixels) // 3 if step[ENDS_TABLE] else 0):
        for channel in range(3):
            at = _U(3 * pixel + channel)
            pixels[at] = _entry(table, channel, pixels[at])


@inlined
def _entry(table: Array, channel: int, level: int) -> int:
    return signed(table[_U(256 * channel + signed(level))])


@lean
def _calculate(levels: Array, change: int, amount: float, mean: np.float32) -> None:
    if change == changes.SOLARIZE:
        threshold = np.uint8(amount)
        for at in range(len(levels)):
            levels[at] = ~levels[at] if levels[at] >= threshold else levels[at]
    elif change == changes.POSTERIZE:
        kept = np.uint8(0xFF00 >> int(amount))
        for at in range(len(levels)):
            levels[at] &= kept
    else:
        factor = _F(amount)
        other = mean * (_F(1) - factor)
        for at in range(len(levels)):
            levels[at] = level_of(_F(levels[at]) * factor + other)


@lean
def _mean_grey(pixels: Array, table: Array, is_identity: bool) -> np.float32:
    total, count = 0, len(pixels) // 3
    for pixel in range(count if is_identity else 0):
        at = 3 * pixel
        total += grey_of(pixels[_U(at)], pixels[_U(at + 1)], pixels[_U(at + 2)])
    for pixel in range(0 if is_identity else count):
        red, green, blue = (
            pixels[_U(3 * pixel)],
            pixels[_U(3 * pixel + 1)],
            pixels[_U(3 * pixel + 2)],
        )
        total += grey_of(_entry(table, 0, red), _entry(table, 1, green), _entry(table, 2, blue))
    return _F(total / count)


@inner
def _counts_of(pixels: Array, table: Array) -> Array:
    """How many pixels have each level, in each channel, after the table."""
    stored, counts = np.zeros(TABLE_SIZE, np.int32), np.zeros(TABLE_SIZE, np.int32)
    for pixel in range(len(pixels) // 3):
        for channel in range(3):
            stored[_U(256 * channel + signed(pixels[_U(3 * pixel + channel)]))] += 1
    for entry in range(TABLE_SIZE):
        counts[(entry & ~255) + signed(table[entry])] += stored[entry]
    return counts


@inlined
def _range_of(counts: Array) -> tuple[int, int]:
    low, high = 0, 255
    while not counts[low]:
        low += 1
    while not counts[high]:
        high -= 1
    return low, high


@lean
def _stretch(table: Array, counts: Array) -> None:
    low, high = _range_of(counts)
    share = _F(high - low) * _F(1 / 255)
    for entry in range(256 if high > low else 0):
        table[entry] = level_of(_F(signed(table[entry]) - low) / share)


@lean
def _equalize(table: Array, counts: Array, pixels: int) -> None:
    """It turns `counts` into each level's new one."""
    step, below = (pixels - counts[_range_of(counts)[1]]) // 255, 0
    if not step:
        return
    for level in range(256):
        counts[level], below = min((below + step // 2) // step, 255), below + counts[level]
    for entry in range(256):
        table[entry] = counts[table[entry]]
