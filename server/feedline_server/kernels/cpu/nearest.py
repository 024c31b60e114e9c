"""Moves a mask: each output pixel is a copy of the nearest one of the input.

It follows the transforms one by one, since a fused flip and resize would break ties the other way.
It goes from the output backwards, so that no size in between costs memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.transforms.base import Geometric


def transform_nearest(
    masks: Array, transforms: Sequence[Geometric], row: int, fill: float, out: Array
) -> None:
    """The last two axes of `masks` and `out` are y and x. `row` is the sample's in the batch."""
    if first_turn(transforms, row) < len(transforms):
        places, inside = places_of(transforms, row, masks.shape[-1], out.shape[-2:])
        out[...] = masks.reshape(*masks.shape[:-2], -1).take(places, axis=-1)
        np.copyto(out, fill, "unsafe", ~inside)
        return
    (across, in_x), (down, in_y) = (
        picks_of(transforms, row, axis, np.arange(out.shape[-1 - axis])) for axis in range(2)
    )
    # The order that keeps the array in between smaller.
    if len(down) * masks.shape[-1] <= masks.shape[-2] * len(across):
        out[...] = masks.take(down * in_y, axis=-2).take(across * in_x, axis=-1)
    else:
        out[...] = masks.take(across * in_x, axis=-1).take(down * in_y, axis=-2)
    if not (in_x.all() and in_y.all()):
        out[..., ~in_y, :] = fill
        out[..., ~in_x] = fill


def first_turn(transforms: Sequence[Geometric], row: int) -> int:
    """The place of the first transform that mixes this sample's rows and columns."""
    turns = (n for n, transform in enumerate(transforms) if not transform.is_separable(row))
    return next(turns, len(transforms))


def picks_of(
    transforms: Sequence[Geometric], row: int, axis: int, index: Array
) -> tuple[Array, Array]:
    """For these output indices along an axis: the input's, and whether there is one."""
    inside = np.ones(index.shape, bool)
    for transform in reversed(transforms):
        index = transform.source_indices(row, axis, index)
        if transform.clipped[row]:
            inside &= (index >= 0) & (index < transform.before[row, axis])
    return index, inside


def places_of(
    transforms: Sequence[Geometric], row: int, width: int, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """For each output pixel: its place in a flat input of this width, and whether it has one."""
    x, y, inside = _sources(
        transforms, row, np.arange(shape[1])[None], np.arange(shape[0])[:, None]
    )
    return (y * width + x) * inside, inside


def _sources(
    transforms: Sequence[Geometric], row: int, x: Array, y: Array
) -> tuple[Array, Array, Array]:
    turn, inside = first_turn(transforms, row), np.ones((), bool)
    if turn < len(transforms):
        x, y, inside = _sources(transforms[turn + 1 :], row, x, y)
        x, y, is_in_picture = transforms[turn].source_pixels(row, x, y)
        inside = inside & is_in_picture
    (x, in_x), (y, in_y) = (
        picks_of(transforms[:turn], row, 0, x),
        picks_of(transforms[:turn], row, 1, y),
    )
    return x, y, inside & in_x & in_y
