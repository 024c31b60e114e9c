"""Changes of colour. A run of those that go by each level alone is one table."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inlined, inner, lean, signed
from feedline_server.kernels import changes
from feedline_server.kernels.step import AMOUNT, BEGINS_TABLE, BLUR_SIZE, CHANGE, ENDS_TABLE, SIZE

# The changes that give each level by that level alone. A run of them fills one table. The table has
# 256 entries for each channel. The arithmetic is torchvision's for uint8.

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


# The changes that need more than one level. The arithmetic is torchvision's for uint8. The loops
# have no branches, so that the compiler takes many pixels at a time.

_I = np.int32


@inner
def recolour_image(pixels: Array, step: Array, amount: float) -> None:
    """`pixels` is flat RGB, and changes in place."""
    change, width, height = step[CHANGE], step[SIZE], step[SIZE + 1]
    if change == changes.BLUR:
        _blur(pixels, width, height, amount, step[BLUR_SIZE:])
    elif change == changes.SHARPNESS:
        _sharpen(pixels, 3 * width, height, _F(amount))
    elif change == changes.HUE:
        _turn_hues(pixels, _F(amount))
    elif change == changes.HSV_GAINS:
        gains = step.view(np.float64)
        turn = _F(np.floor(180 * amount) % 180)
        _apply_gains(pixels, turn, _F(gains[AMOUNT + 1]), _F(gains[AMOUNT + 2]))
    elif change == changes.PILLOW_HUE:
        _turn_hues_as_pillow(pixels, _F(int(255 * amount) % 256))
    elif change == changes.LIFT_DARK:
        lift = np.uint8(amount)
        for at in range(len(pixels)):
            pixels[at] = np.uint8(pixels[at] + lift) if pixels[at] < 128 else pixels[at]
    else:
        _saturate(pixels, _F(amount if change == changes.SATURATION else 0))


@inlined
def level_of(value: np.float32) -> np.uint8:
    return np.uint8(_I(_within(value, _F(0), _F(255))))


@inlined
def _within(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    value = value if value > low else low
    return value if value < high else high


@inlined
def grey_of(red: int, green: int, blue: int) -> int:
    return int(_I(_F(red) * _F(0.2989) + _F(green) * _F(0.587) + _F(blue) * _F(0.114)))


@lean
def _saturate(pixels: Array, factor: np.float32) -> None:
    for pixel in range(len(pixels) // 3):
        at = 3 * pixel
        red, green, blue = pixels[_U(at)], pixels[_U(at + 1)], pixels[_U(at + 2)]
        other = _F(_I(grey_of(red, green, blue))) * (_F(1) - factor)
        pixels[_U(at)] = level_of(_F(red) * factor + other)
        pixels[_U(at + 1)] = level_of(_F(green) * factor + other)
        pixels[_U(at + 2)] = level_of(_F(blue) * factor + other)


@inlined
def _hsv_at(pixels: Array, at: int) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Its highest level and the spread of its levels. Its hue, in sixths of the circle, is the
    third number plus the fourth over that spread."""
    red, green, blue = _F(pixels[_U(at)]), _F(pixels[_U(at + 1)]), _F(pixels[_U(at + 2)])
    high, low = (green, blue) if green > blue else (blue, green)
    high, low = red if red > high else high, red if red < low else low
    start, apart = (_F(2), blue - red) if high == green else (_F(4), red - green)
    start, apart = (_F(0), green - blue) if high == red else (start, apart)
    return high, high - low, start, apart


@lean
def _turn_hues(pixels: Array, turn: np.float32) -> None:
    for pixel in range(len(pixels) // 3):
        at = 3 * pixel
        high, spread, start, apart = _hsv_at(pixels, at)
        hue = start + apart / _within(spread, _F(1), _F(255)) + _F(6) * turn
        pixels[_U(at)] = _level_at(hue + _F(5), high, spread)
        pixels[_U(at + 1)] = _level_at(hue + _F(3), high, spread)
        pixels[_U(at + 2)] = _level_at(hue + _F(1), high, spread)


@inlined
def _level_at(place: np.float32, high: np.float32, spread: np.float32) -> np.uint8:
    place -= _F(6) * np.floor(place / _F(6))
    share = _within(place if place < _F(4) - place else _F(4) - place, _F(0), _F(1))
    return level_of((high - spread * share) * _F(255.999 / 255))


@lean
def _apply_gains(pixels: Array, turn: np.float32, richer: np.float32, lighter: np.float32) -> None:
    """OpenCV has 180 hues, and divides by way of reciprocals with 12 binary places."""
    one, half = _F(1 / 4096), _F(0.5)
    for pixel in range(len(pixels) // 3):
        high, spread, start, apart = _hsv_at(pixels, 3 * pixel)
        per_level = np.rint(_F(255 * 4096) / (high if high > _F(1) else _F(1)))
        per_spread = np.rint(_F(30 * 4096) / (spread if spread > _F(1) else _F(1)))
        hue = np.floor((start * spread + apart) * per_spread * one + half) + turn
        hue = hue - _F(180) if hue >= _F(180) else hue
        saturation = _whole_level(np.floor(spread * per_level * one + half) * richer)
        _put_hsv(pixels, 3 * pixel, hue * _F(1 / 30), saturation, _whole_level(high * lighter))


@lean
def _turn_hues_as_pillow(pixels: Array, turn: np.float32) -> None:
    """Pillow cuts hue and saturation to whole levels. A hue of 255 is a full turn."""
    for pixel in range(len(pixels) // 3):
        high, spread, start, _ = _hsv_at(pixels, 3 * pixel)
        divisor = spread if spread > _F(1) else _F(1)
        # Where a hue is a whole level, these roundings decide which one it is cut to.
        sixths = _F(_pillows_sixths(pixels, 3 * pixel, high, divisor, start))
        share = _F(sixths / 6.0 + (1.0 if sixths < 0 else 0.0))
        hue = _F(np.floor(share * 255.0)) + turn
        hue = hue - _F(256) if hue >= _F(256) else hue
        saturation = _F(np.floor(spread / (high if high > _F(1) else _F(1)) * 255.0))
        _put_hsv(pixels, 3 * pixel, hue * _F(6 / 255), saturation, high)


@inlined
def _pillows_sixths(
    pixels: Array, at: int, high: np.float32, spread: np.float32, start: np.float32
) -> float:
    red = (high - _F(pixels[_U(at)])) / spread
    green = (high - _F(pixels[_U(at + 1)])) / spread
    blue = (high - _F(pixels[_U(at + 2)])) / spread
    plus, minus = (red, blue) if start == _F(2) else (green, red)
    plus, minus = (blue, green) if start == _F(0) else (plus, minus)
    return float(np.float64(start) + plus - minus)


@inlined
def _whole_level(value: np.float32) -> np.float32:
    return _F(np.floor(value if value < _F(255) else _F(255)))


@inlined
def _put_hsv(
    pixels: Array, at: int, hue: np.float32, saturation: np.float32, value: np.float32
) -> None:
    """`hue` is in sixths of the circle, from -1 to 6. The others are levels."""
    spread, top = value * saturation * _F(1 / 255), value + _F(0.5)
    hue = hue + _F(6) if hue < _F(0) else hue
    # How far each channel is from its highest level towards its lowest.
    red = _within(_F(2) - abs(hue - _F(3)), _F(0), _F(1))
    green = _within(abs(hue - _F(2)) - _F(1), _F(0), _F(1))
    blue = _within(abs(hue - _F(4)) - _F(1), _F(0), _F(1))
    pixels[_U(at)] = np.uint8(_I(top - spread * red))
    pixels[_U(at + 1)] = np.uint8(_I(top - spread * green))
    pixels[_U(at + 2)] = np.uint8(_I(top - spread * blue))


@inner
def _sharpen(pixels: Array, length: int, height: int, factor: np.float32) -> None:
    """The pixels along the edge stay as they are."""
    original, columns = pixels.copy(), np.empty(length, np.int32)
    for y in range(1, height - 1):
        above, own, below = (
            original[length * (y - 1) :],
            original[length * y :],
            original[length * (y + 1) :],
        )
        for x in range(length):
            columns[x] = above[x] + own[x] + below[x]
        target = pixels[length * y + 3 :]
        for x in range(length - 6):
            level = _I(own[_U(x + 3)])
            total = _I(columns[x] + columns[_U(x + 3)] + columns[_U(x + 6)] + 4 * level)
            blurred = _I(_F(total) * _F(1 / 13) + _F(0.5))
            target[x] = level_of(_F(level) + _F(_I(blurred - level)) * (_F(1) - factor))


@inner
def _gaussian(size: int, sigma: float) -> Array:
    weights = np.empty(size, np.float32)
    for tap in range(size):
        weights[tap] = np.exp(-0.5 * ((tap - size // 2) / sigma) ** 2)
    total = weights.sum()
    for tap in range(size):
        weights[tap] /= total
    return weights


@compiled
def gaussians(size: int, sigmas: Array) -> Array:
    """A blur's weights along one axis for each sigma, so that another backend can use the same."""
    weights = np.empty((len(sigmas), size), np.float32)
    for row in range(len(sigmas)):
        own = _gaussian(size, sigmas[row])
        for tap in range(size):
            weights[row, tap] = own[tap]
    return weights


@inner
def _reflected(index: int, size: int) -> int:
    period = max(2 * size - 2, 1)
    index = abs(index) % period
    return index if index < size else period - index


@inner
def _blur(pixels: Array, width: int, height: int, sigma: float, size: Array) -> None:
    across, down = _gaussian(size[0], sigma), _gaussian(size[1], sigma)
    original, length, margin = pixels.copy(), 3 * width, size[0] // 2
    padded, line = np.empty(length + 6 * margin, np.float32), np.empty(length, np.float32)
    for y in range(height):
        line.fill(0)
        for tap in range(len(down)):
            source = original[length * _reflected(y + tap - len(down) // 2, height) :]
            weight = down[tap]
            for x in range(length):
                line[x] += weight * _F(source[x])
        for x in range(width + 2 * margin):
            at = 3 * (x - margin if margin <= x < width + margin else _reflected(x - margin, width))
            for channel in range(3):
                padded[3 * x + channel] = line[at + channel]
        line.fill(0.5)
        for tap in range(len(across)):
            shifted, weight = padded[3 * tap :], across[tap]
            for x in range(length):
                line[x] += weight * shifted[x]
        target = pixels[length * y :]
        for x in range(length):
            target[x] = level_of(line[x])
