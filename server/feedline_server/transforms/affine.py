"""Maps of the plane, one for each sample.

Affine ones are arrays of (samples, 2, 3), and projective ones matrices of (samples, 3, 3). A point
whose third coordinate is not positive lies beyond the horizon, and is in no picture.

A pixel is a unit square, so the first one's centre is at 0.5, 0.5. Boxes count in the same way.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array

# Pixels are looked up in whole numbers with this many binary places, so that every backend and
# every kind of field picks the same ones.
PLACES = 24
# The least third coordinate, and a place in pixels that is outside any picture.
HORIZON, FAR = 1e-9, float(1 << 30)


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


def as_matrices(maps: Array) -> Array:
    """Adds the last row to affine maps."""
    return np.concatenate([maps, np.tile([0, 0, 1], (len(maps), 3 - maps.shape[1], 1))], axis=1)


def product(second: Array, first: Array) -> Array:
    """Not by BLAS, whose rounding may depend on the batch and on the host."""
    matrices: Array = (second[..., None] * first[:, None]).sum(axis=2)
    return matrices


def inverses_of(matrices: Array) -> Array:
    """Each is only a positive multiple of the inverse, which is the same map."""
    cofactors = np.cross(matrices[:, [1, 2, 0]], matrices[:, [2, 0, 1]])
    signs = np.sign((cofactors[:, :1] * matrices[:, :1]).sum(axis=2, keepdims=True))
    inverses: Array = cofactors.transpose(0, 2, 1) * signs
    return inverses


def projected(matrices: Array, points: Array) -> Array:
    """As `mapped`. A point beyond the horizon goes far away, on the side that it went out by."""
    moved = mapped(matrices, points)
    flat: Array = moved[..., :2] / np.maximum(moved[..., 2:], HORIZON)
    return flat


def onto_corners(corners: Array) -> Array:
    """The matrices that take the unit square to these, which are in the order of `corners_of`."""
    first, *others = np.insert(corners.astype(np.float64), 2, 1, axis=2).transpose(1, 0, 2)
    across, down, last = others
    # The corners' third coordinates, by Cramer's rule: across + down = first + last.
    a, b, c = (
        (np.cross(one, other) * third).sum(axis=1, keepdims=True)
        for one, other, third in ((down, last, first), (last, across, first), (down, last, across))
    )
    matrices = np.stack([a * across - c * first, b * down - c * first, c * first], axis=2)
    middles = a + b  # Twice the third coordinate of the square's centre, which becomes 1.
    scaled: Array = 2 * matrices / np.where(middles == 0, np.inf, middles)[..., None]
    return scaled


def corners_of(low: Array, high: Array) -> Array:
    """All four of each rectangle."""
    is_high = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)
    return np.where(is_high, high[:, None], low[:, None])


def lookups_of(maps: Array) -> Array:
    """The maps from an output pixel's indices to where its centre came from, in whole numbers."""
    (a, b, x), (c, d, y) = maps[:, :2].transpose(1, 2, 0)
    first, second = np.stack([d, -c]) / (a * d - b * c), np.stack([-b, a]) / (a * d - b * c)
    inverse = np.stack([first, second, first * (0.5 - x) + second * (0.5 - y)]).T
    lookups: Array = np.rint(inverse * (1 << PLACES)).astype(np.int64, order="C")
    return lookups


def looked_up(one_map: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Where the centres of these output pixels came from, with PLACES binary places."""
    (a, b, c), (d, e, f) = lookups_of(one_map[None])[0]
    return a * x + (b * y + c), d * x + (e * y + f)


def projected_back(matrix: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """As `looked_up`, for a projective map. The CPU kernel has the same arithmetic."""
    across, down, depth = (
        a * (x + 0.5) + (b * (y + 0.5) + c) for a, b, c in inverses_of(matrix[None])[0]
    )
    share = 1 / np.maximum(depth, HORIZON)
    x, y = (np.where(depth > HORIZON, each * share, FAR).clip(-FAR, FAR) for each in (across, down))
    return (x * (1 << PLACES)).astype(np.int64), (y * (1 << PLACES)).astype(np.int64)
