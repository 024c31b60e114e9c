"""Affine maps of the plane, one for each sample: arrays of (samples, 2, 3).

A pixel is a unit square, so the first one's centre is at 0.5, 0.5. Boxes count in the same way.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array

# Pixels are looked up in whole numbers with this many binary places, so that every backend and
# every kind of field picks the same ones.
PLACES = 24


def maps_of(
    degrees: Array, shears: Array, scales: Array | float, centres: Array, targets: Array
) -> Array:
    """Shears, turns clockwise and scales about `centres`, and moves those to `targets`.

    `shears` has an angle along x and one along y, in degrees, as torchvision defines them.
    """
    angles, (along_x, along_y) = np.radians(degrees), np.radians(shears).T
    first = np.stack([np.cos(angles - along_y), np.sin(angles - along_y)]) / np.cos(along_y)
    second = np.stack([-np.sin(angles), np.cos(angles)]) - first * np.tan(along_x)
    first, second = (first * scales).T, (second * scales).T
    offsets = targets - first * centres[:, :1] - second * centres[:, 1:]
    return np.stack([first, second, offsets], axis=2)


def scaling(factors: Array, shifts: Array | int) -> Array:
    """3 by 3 matrices that scale and then shift, by an x and a y for each sample."""
    matrices = np.zeros((len(factors), 3, 3))
    matrices[:, [0, 1], [0, 1]], matrices[:, :2, 2], matrices[:, 2, 2] = factors, shifts, 1
    return matrices


def mapped(maps: Array, points: Array) -> Array:
    """`points` is (maps, any number, 2)."""
    first, second, offsets = maps.transpose(2, 0, 1)[:, :, None]
    moved: Array = points[..., :1] * first + points[..., 1:] * second + offsets
    return moved


def corners_of(low: Array, high: Array) -> Array:
    """All four of each rectangle."""
    is_high = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)
    return np.where(is_high, high[:, None], low[:, None])


def lookups_of(maps: Array) -> Array:
    """The maps from an output pixel's indices to where its centre came from, in whole numbers."""
    (a, b, x), (c, d, y) = maps.transpose(1, 2, 0)
    first, second = np.stack([d, -c]) / (a * d - b * c), np.stack([-b, a]) / (a * d - b * c)
    inverse = np.stack([first, second, first * (0.5 - x) + second * (0.5 - y)]).T
    lookups: Array = np.rint(inverse * (1 << PLACES)).astype(np.int64, order="C")
    return lookups


def looked_up(one_map: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Where the centres of these output pixels came from, with PLACES binary places."""
    (a, b, c), (d, e, f) = lookups_of(one_map[None])[0]
    return a * x + (b * y + c), d * x + (e * y + f)
