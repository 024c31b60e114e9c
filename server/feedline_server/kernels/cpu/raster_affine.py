"""Takes an array of any number type and any channels through an affine map."""

from __future__ import annotations

import itertools

import numpy as np

from feedline.fields import Array
from feedline_server.transforms import affine
from feedline_server.transforms.base import Affine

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
