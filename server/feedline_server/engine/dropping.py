"""Takes the bad samples out of a batch within its own buffer, so a large one needs no second."""

from __future__ import annotations

import math

import numpy as np

from feedline.fields import Array, Csr, Ragged, offsets_of
from feedline.wire import layout
from feedline.wire.layout import Listed, WireColumn
from feedline_server.types.base import Schema


def drop_rows(packed: layout.Packed, schema: Schema, kept: Array, leave_blanks: bool) -> None:
    """With `leave_blanks` the other rows stay, as zeros or as empty. Each array keeps its place."""
    for described, column in zip(packed.columns, layout.unpack(*packed).values(), strict=True):
        if described.name in (layout.IDS, layout.POSITIONS) and leave_blanks:
            continue
        shape = schema[described.name].shape if described.name in schema else ()
        arrays = _kept_arrays(column, shape, kept, leave_blanks)
        for description, array in zip(described.arrays, arrays, strict=True):
            description.shape[:] = array.shape


def _kept_arrays(
    column: WireColumn, shape: tuple[int, ...], kept: Array, leave_blanks: bool
) -> list[Array]:
    rows = kept | leave_blanks
    if isinstance(column, Listed):
        items = _kept_arrays(column.items, shape, kept.repeat(column.counts), False)
        return [*items, _put(column.counts, (column.counts * kept)[rows])]
    if isinstance(column, Ragged):
        shapes = np.where(kept[:, None], column.shapes, np.maximum(shape, 0))[rows]
        return [_closed_up(column.values, column.offsets, kept), _put(column.shapes, shapes)]
    if isinstance(column, Csr):
        indptr = offsets_of((np.diff(column.indptr) * kept)[rows])
        arrays = [_closed_up(each, column.indptr, kept) for each in (column.data, column.indices)]
        return [*arrays, _put(column.indptr, indptr)]
    if leave_blanks:
        column[~kept] = 0
        return [column]
    _closed_up(column.reshape(-1), np.arange(len(column) + 1) * math.prod(column.shape[1:]), kept)
    return [column[: kept.sum()]]


def _put(room: Array, values: Array) -> Array:
    room[: len(values)], room[len(values) :] = values, 0
    return values


def _closed_up(values: Array, offsets: Array, kept: Array) -> Array:
    """Moves the kept rows of a flat array to its start. NumPy needs no copy for that."""
    edges, size = np.flatnonzero(np.diff(kept, prepend=False, append=False)), 0
    for start, stop in offsets[edges].reshape(-1, 2).tolist():
        values[size : size + stop - start] = values[start:stop]
        size += stop - start
    values[size:] = 0  # A bad sample's room may still hold what an earlier batch left there.
    return values[:size]
