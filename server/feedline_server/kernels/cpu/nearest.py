"""Moves a mask: each output pixel is a copy of the nearest one of the input.

It follows the moves one by one, since a fused flip and resize would break ties the other way. It
goes from the output backwards, so that no size in between costs memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.plan import affine
from feedline_server.plan.geometry import Affine, Flip, Move, Reframe, Resize


def move_nearest(masks: Array, moves: Sequence[Move], row: int, fill: float, out: Array) -> None:
    """The last two axes of `masks` and `out` are y and x. `row` is the sample's, in the moves."""
    if first_turn(moves, row) < len(moves):
        places, inside = places_of(moves, row, masks.shape[-1], out.shape[-2:])
        out[...] = masks.reshape(*masks.shape[:-2], -1).take(places, axis=-1)
        np.copyto(out, fill, "unsafe", ~inside)
        return
    (across, in_x), (down, in_y) = (
        picks_of(moves, row, axis, np.arange(out.shape[-1 - axis])) for axis in range(2)
    )
    # The order that keeps the array in between smaller.
    if len(down) * masks.shape[-1] <= masks.shape[-2] * len(across):
        out[...] = masks.take(down * in_y, axis=-2).take(across * in_x, axis=-1)
    else:
        out[...] = masks.take(across * in_x, axis=-1).take(down * in_y, axis=-2)
    if not (in_x.all() and in_y.all()):
        out[..., ~in_y, :] = fill
        out[..., ~in_x] = fill


def first_turn(moves: Sequence[Move], row: int) -> int:
    """The place of the first move that does not keep this sample's rows and columns apart."""
    turns = (n for n, move in enumerate(moves) if isinstance(move, Affine) and move.chosen[row])
    return next(turns, len(moves))


def picks_of(moves: Sequence[Move], row: int, axis: int, index: Array) -> tuple[Array, Array]:
    """For these output indices along an axis: the input's, and whether there is one."""
    inside = np.ones(index.shape, bool)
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


def places_of(
    moves: Sequence[Move], row: int, width: int, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """For each output pixel: its place in a flat input of this width, and whether it has one."""
    x, y, inside = _sources(moves, row, np.arange(shape[1])[None], np.arange(shape[0])[:, None])
    return (y * width + x) * inside, inside


def _sources(moves: Sequence[Move], row: int, x: Array, y: Array) -> tuple[Array, Array, Array]:
    turn, inside = first_turn(moves, row), np.ones((), bool)
    if turn < len(moves):
        move = moves[turn]
        assert isinstance(move, Affine)
        x, y, inside = _sources(moves[turn + 1 :], row, x, y)
        x, y = (each >> affine.PLACES for each in affine.looked_up(move.maps[row], x, y))
        width, height = move.before[row]
        inside = inside & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    (x, in_x), (y, in_y) = picks_of(moves[:turn], row, 0, x), picks_of(moves[:turn], row, 1, y)
    return x, y, inside & in_x & in_y
