"""Moves a mask: each output pixel is a copy of the nearest one of the input.

It follows the transforms one by one, since a fused flip and resize would break ties the other way.
It goes from the output backwards, so that no size in between costs memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.outlines import FINE, HEIGHT, OBJECT, START, STOP, Outlines
from feedline_server.jit.compiled import compiled, inlined, lean, signed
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


# Draws outlines at the size that the transforms give them, as pycocotools' masks would come out.
# Down each column of the output, a part marks the rows where it begins and ends. One sweep over the
# rectangle of those marks then fills it in.

_U = np.uintp
_CLEARED_AT_ONCE = 4096


class _Canvas(NamedTuple):
    # For each line between two of the input's columns, and rows: the output's line that it becomes.
    columns: Array
    rows: Array
    # Has a row more than the output. It is clear between parts.
    marks: Array
    # The left, top, right and bottom of the marks.
    box: Array


def draw_outlines(
    outlines: Outlines,
    kept: Array,
    size: Array,
    transforms: Sequence[Geometric],
    row: int,
    out: Array,
) -> None:
    """Gives `out` a plane for each of the `kept` objects of an image of this width and height."""
    planes = np.full(outlines.objects, -1)
    planes[kept] = np.arange(len(kept))
    if (turn := first_turn(transforms, row)) == len(transforms):
        _draw(
            outlines.parts, outlines.numbers, planes, _canvas(size, transforms, row, out.shape), out
        )
        return
    # A turn mixes rows and columns, so each is drawn as it is before that, and then looked up.
    plane = np.empty((1, *transforms[turn].before[row, ::-1]), np.uint8)
    canvas = _canvas(size, transforms[:turn], row, plane.shape)
    places, inside = places_of(transforms[turn:], row, plane.shape[2], out.shape[1:])
    # For each output row, the first and the last place that it takes.
    lows, highs = places.min(axis=1, initial=plane.size, where=inside), places.max(axis=1)
    _draw(outlines.parts[:0], outlines.numbers, planes, canvas, out)
    for number, target in enumerate(out):
        _draw(outlines.parts, outlines.numbers, np.where(planes == number, 0, -1), canvas, plane)
        drawn = np.flatnonzero(plane[0].any(axis=1)) * plane.shape[2]
        if len(drawn):
            rows = (highs >= drawn[0]) & (lows < drawn[-1] + plane.shape[2])
            target[rows] = plane.take(places[rows]) * inside[rows]


def _canvas(
    size: Array, transforms: Sequence[Geometric], row: int, shape: tuple[int, ...]
) -> _Canvas:
    lines = []
    for axis in range(2):
        picks, inside = picks_of(transforms, row, axis, np.arange(shape[-1 - axis]))
        picks, first = picks[inside], inside.argmax()
        before = np.bincount(picks + 1, minlength=size[axis] + 1).cumsum()
        is_mirrored = len(picks) and picks[0] > picks[-1]
        lines.append(first + (len(picks) - before if is_mirrored else before))
    marks = np.zeros((shape[-2] + 1, shape[-1]), np.uint8)
    return _Canvas(lines[0], lines[1], marks, np.empty(4, np.int64))


@compiled
def _draw(parts: Array, numbers: Array, planes: Array, canvas: _Canvas, out: Array) -> None:
    box = canvas.box
    _clear(out.reshape(-1))
    for part in parts:
        if not 0 <= part[OBJECT] < len(planes) or planes[part[OBJECT]] < 0:
            continue
        box[0], box[1], box[2], box[3] = out.shape[2], out.shape[1], 0, 0
        if part[HEIGHT]:
            _mark_runs(canvas, numbers[part[START] : part[STOP]])
        else:
            _mark_polygon(canvas, numbers[part[START] : part[STOP]])
        _sweep(canvas, out[planes[part[OBJECT]]])


@lean
def _clear(values: Array) -> None:
    """It writes nothing where all is clear already, since a page takes memory only once written."""
    for first in range(0, len(values), _CLEARED_AT_ONCE):
        run, found = values[first : first + _CLEARED_AT_ONCE], np.uint8(0)
        for at in range(len(run)):
            found = np.uint8(found | run[at])
        for at in range(len(run) if found else 0):
            run[at] = 0


@lean
def _sweep(canvas: _Canvas, plane: Array) -> None:
    left, top, right, bottom = canvas.box[0], canvas.box[1], canvas.box[2], canvas.box[3]
    for y in range(top, bottom):
        own, below = canvas.marks[y][left:right], canvas.marks[y + 1][left:right]
        target = plane[y][left:right]
        for x in range(len(own)):
            target[x] |= own[x]
            below[x] ^= own[x]
            own[x] = 0
    for x in range(left, right):
        canvas.marks[bottom, x] = 0


@inlined
def _mark(canvas: _Canvas, column: int, line: int) -> None:
    """Says that the part begins or ends above this row of this column of the input."""
    one, other, y = canvas.columns[column], canvas.columns[column + 1], canvas.rows[line]
    left, right, box = min(one, other), max(one, other), canvas.box
    for x in range(left, right):
        canvas.marks[_U(y), _U(x)] ^= 1
    if left < right:
        box[0], box[1] = min(box[0], left), min(box[1], y)
        box[2], box[3] = max(box[2], right), max(box[3], y)


@lean
def _mark_runs(canvas: _Canvas, ends: Array) -> None:
    width, height, stop = len(canvas.columns) - 1, len(canvas.rows) - 1, 0
    for run in range(1, len(ends), 2):
        start, stop = max(signed(ends[run - 1]), stop), max(signed(ends[run]), stop)
        for column in range(start // height, min(-(-stop // height), width)):
            _mark(canvas, column, max(start - column * height, 0))
            _mark(canvas, column, min(stop - column * height, height))


@lean
def _mark_polygon(canvas: _Canvas, corners: Array) -> None:
    """Each edge marks the columns whose middle it crosses."""
    width, height, count = len(canvas.columns) - 1, len(canvas.rows) - 1, len(corners) // 2
    for corner in range(count):
        following = (corner + 1) % count
        x0, y0 = signed(corners[2 * corner]), signed(corners[2 * corner + 1])
        x1, y1 = signed(corners[2 * following]), signed(corners[2 * following + 1])
        # A column's middle lies between these fine steps and the next.
        first, stop = -((FINE // 2 - min(x0, x1)) // FINE), -((FINE // 2 - max(x0, x1)) // FINE)
        for column in range(max(first, 0), min(stop, width)):
            y = _crossing(x0, y0, x1, y1, FINE * column + FINE // 2)
            _mark(canvas, column, max(0, min(-((FINE // 2 - y) // FINE), height)))


@inlined
def _crossing(x0: int, y0: int, x1: int, y1: int, x: int) -> int:
    """The upper of the two fine steps between which an edge goes from `x` to the next.

    The edge is walked along its longer axis, upwards in that coordinate, and the other is rounded.
    """
    is_flat = abs(x1 - x0) >= abs(y1 - y0)
    if x0 > x1 if is_flat else y0 > y1:
        x0, y0, x1, y1 = x1, y1, x0, y0
    if is_flat:
        slope = (y1 - y0) / (x1 - x0)
        return min(int(y0 + slope * (x - x0) + 0.5), int(y0 + slope * (x + 1 - x0) + 0.5))
    slope, before, after = (x1 - x0) / (y1 - y0), 0, y1 - y0
    while after - before > 1:
        middle = (before + after) // 2
        if (int(x0 + slope * middle + 0.5) > x) == (x1 > x0):
            after = middle
        else:
            before = middle
    return y0 + before
