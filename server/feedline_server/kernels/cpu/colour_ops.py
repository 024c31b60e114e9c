"""The ops that change an image's colours in place. The arithmetic is torchvision's for uint8."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inner
from feedline_server.kernels.colour_op import (
    BLUR,
    BRIGHTNESS,
    CONTRAST,
    GREY,
    HUE,
    SATURATION,
    SOLARIZE,
)

_F = np.float32


@inner
def recolour_image(
    pixels: Array, width: int, height: int, change: int, amount: float, size: Array
) -> None:
    """`pixels` is flat RGB. `size` is the blur's, along x and y."""
    factor = _F(amount)
    if change == BLUR:
        _blur(pixels, width, height, amount, size)
    elif change == HUE:
        for at in range(0, len(pixels), 3):
            _turn_hue(pixels, np.uintp(at), factor)
    elif change == SOLARIZE:
        threshold = np.uint8(amount)
        for at in range(len(pixels)):
            pixels[at] = ~pixels[at] if pixels[at] >= threshold else pixels[at]
    elif change in (GREY, SATURATION):
        factor = factor if change == SATURATION else _F(0)
        for pixel in range(len(pixels) // 3):
            other = _grey(pixels, 3 * pixel) * (_F(1) - factor)
            for at in range(3 * pixel, 3 * pixel + 3):
                pixels[np.uintp(at)] = _level(_F(pixels[np.uintp(at)]) * factor + other)
    elif change in (BRIGHTNESS, CONTRAST):
        total = 0
        for pixel in range(len(pixels) // 3 if change == CONTRAST else 0):
            total += int(_grey(pixels, 3 * pixel))
        other = _F(total / (width * height)) * (_F(1) - factor)
        for at in range(len(pixels)):
            pixels[at] = _level(_F(pixels[at]) * factor + other)


@inner
def _level(value: np.float32) -> np.uint8:
    return np.uint8(max(0, min(255, int(np.int32(value)))))


@inner
def _grey(pixels: Array, at: int) -> np.float32:
    red, green, blue = (
        _F(pixels[np.uintp(at)]),
        _F(pixels[np.uintp(at + 1)]),
        _F(pixels[np.uintp(at + 2)]),
    )
    return _F(np.int32(red * _F(0.2989) + green * _F(0.587) + blue * _F(0.114)))


@inner
def _turn_hue(pixels: Array, at: np.uintp, turn: np.float32) -> None:
    red, green, blue = _F(pixels[at]), _F(pixels[at + np.uintp(1)]), _F(pixels[at + np.uintp(2)])
    high = np.maximum(red, np.maximum(green, blue))
    spread = high - np.minimum(red, np.minimum(green, blue))
    if spread == 0:
        return
    # In sixths of the circle.
    if high == red:
        hue = (green - blue) / spread
    elif high == green:
        hue = _F(2) + (blue - red) / spread
    else:
        hue = _F(4) + (red - green) / spread
    for channel in range(3):
        place = hue + _F(6) * turn + _F(5 - 2 * channel)
        place -= _F(6) * np.floor(place / _F(6))
        share = np.maximum(_F(0), np.minimum(_F(1), np.minimum(place, _F(4) - place)))
        pixels[at + np.uintp(channel)] = _level((high - spread * share) * _F(255.999 / 255))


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
            target[x] = _level(line[x])
