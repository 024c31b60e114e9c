"""Takes the bad samples out of a batch within its own buffer, so a large one needs no second."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array, Csr, Ragged, offsets_of
from feedline.wire import layout
from feedline_server.schema import Schema


def drop_rows(packed: layout.Packed, schema: Schema, kept: Array, leave_blanks: bool) -> None:
    """With `leave_blanks` the other rows stay, as zeros or as empty. Each array keeps its place."""
    rows = kept | leave_blanks
    for described, column in zip(packed.columns, layout.unpack(*packed).values(), strict=True):
        if isinstance(column, Ragged):
            empty = np.maximum(schema[described.name].shape, 0)
            shapes = np.where(kept[:, None], column.shapes, empty)[rows]
            arrays = [_closed_up(column.values, column.offsets, kept), _put(column.shapes, shapes)]
        elif isinstance(column, Csr):
            indptr = offsets_of((np.diff(column.indptr) * kept)[rows])
            arrays = [
                _closed_up(each, column.indptr, kept) for each in (column.data, column.indices)
            ]
            arrays.append(_put(column.indptr, indptr))
        elif leave_blanks:
            arrays = [column]
            if described.name not in (layout.IDS, layout.POSITIONS):
                column[~kept] = 0
        else:
            _closed_up(column.reshape(-1), np.arange(len(column) + 1) * column[0].size, kept)
            arrays = [column[: kept.sum()]]
        for description, array in zip(described.arrays, arrays, strict=True):
            description.shape[:] = array.shape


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
