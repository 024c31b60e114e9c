"""Moves a mask: each output row and column is a copy of the nearest one of the input.

It follows the moves one by one, since a fused flip and resize would break ties the other way.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.plan.geometry import Flip, Move, Reframe, Resize


def move_nearest(masks: Array, moves: Sequence[Move], row: int, fill: float, out: Array) -> None:
    """The last two axes of `masks` and `out` are y and x. `row` is the sample's, in the moves."""
    (across, in_x), (down, in_y) = (
        _picks(moves, row, axis, out.shape[-1 - axis]) for axis in range(2)
    )
    # The order that keeps the array in between smaller.
    if len(down) * masks.shape[-1] <= masks.shape[-2] * len(across):
        out[...] = masks.take(down * in_y, axis=-2).take(across * in_x, axis=-1)
    else:
        out[...] = masks.take(across * in_x, axis=-1).take(down * in_y, axis=-2)
    if not (in_x.all() and in_y.all()):
        out[..., ~in_y, :] = fill
        out[..., ~in_x] = fill


def _picks(moves: Sequence[Move], row: int, axis: int, size: int) -> tuple[Array, Array]:
    """For each output index along an axis: the input's index, and whether there is one."""
    # It goes from the output backwards, so that no size in between costs memory.
    index, inside = np.arange(size), np.ones(size, bool)
    for move in reversed(moves):
        match move:
            case Flip() if move.mirrored[row, axis]:
                index = move.before[row, axis] - 1 - index
            case Reframe():
                index = index + move.corners[row, axis]
                inside &= (index >= 0) & (index < move.before[row, axis])
            case Resize():
                scaled = (index + 0.5) * int(move.before[row, axis]) / int(move.after[row, axis])
                index = scaled.astype(np.int64)
    return index, inside
