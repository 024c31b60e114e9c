"""Puts rows that were made apart into one buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import FeedlineError
from feedline.fields import Array, Csr, Ragged, indices_in_runs, offsets_of
from feedline.wire import layout
from feedline.wire.layout import Listed, WireColumn

# Rows of fewer values are sooner moved all at once, by an index for each value.
_SHORT = 128


def gather(
    pieces: Sequence[Mapping[str, WireColumn]],
    places: Sequence[Array],
    allocate: Callable[[int], Array],
) -> layout.Packed:
    """Copies each piece's rows to its places, which together name each row once."""
    if any(_forms(piece) != _forms(pieces[0]) for piece in pieces):
        raise FeedlineError(
            "workers made the same pipeline with different fields or types; give them all the same "
            "version of Feedline and of your own code"
        )
    rooms = {name: _room([piece[name] for piece in pieces], places) for name in pieces[0]}
    packed = layout.pack(rooms, allocate)
    for name, whole in layout.unpack(*packed).items():
        for piece, rows in zip(pieces, places, strict=True):
            _copy(piece[name], whole, rows)
    return packed


def places_of_items(pieces: Sequence[Listed], places: Sequence[Array]) -> tuple[Array, list[Array]]:
    """For lists whose rows go to these places: the counts then, and each piece's items' places."""
    counts = np.concatenate([each.counts for each in pieces])[np.concatenate(places).argsort()]
    offsets = offsets_of(counts)
    return counts, [indices_in_runs(offsets[rows], counts[rows]) for rows in places]


def _forms(piece: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    return [(name, *_form(column)) for name, column in piece.items()]


def _form(column: Any) -> tuple[Any, ...]:
    if isinstance(column, Listed):
        return "list", *_form(column.items)
    if isinstance(column, Ragged):
        return "ragged", column.values.dtype, column.shapes.shape[1]
    if isinstance(column, Csr):
        return "sparse", column.data.dtype, column.shape[1]
    return "dense", column.dtype, column.shape[1:]


def _as_ragged(column: Csr) -> list[Ragged]:
    return [Ragged(each, np.diff(column.indptr)[:, None]) for each in (column.data, column.indices)]


def _room(columns: Sequence[Any], places: Sequence[Array]) -> Any:
    first = columns[0]
    if isinstance(first, Listed):
        counts, item_places = places_of_items(columns, places)
        return Listed(_room([each.items for each in columns], item_places), counts)
    if isinstance(first, Csr):
        data, indices = (
            _room(each, places) for each in zip(*map(_as_ragged, columns), strict=True)
        )
        indptr = offsets_of(data.shapes[:, 0])
        return Csr(data.values, indices.values, indptr, (len(data), first.shape[1]))
    if not isinstance(first, Ragged):
        return layout.Blank(first.dtype, (sum(map(len, columns)), *first.shape[1:]))
    shapes = np.concatenate([each.shapes for each in columns])[np.concatenate(places).argsort()]
    count = sum(len(each.values) for each in columns)
    return Ragged(layout.Blank(first.values.dtype, (count,)), shapes)


def _copy(column: Any, whole: Any, rows: Array) -> None:
    if isinstance(column, Listed):
        _copy(column.items, whole.items, indices_in_runs(whole.offsets[rows], column.counts))
        return
    if isinstance(column, Csr):
        for part, room in zip(_as_ragged(column), _as_ragged(whole), strict=True):
            _copy(part, room, rows)
        return
    if not isinstance(column, Ragged):
        whole[rows] = column
        return
    if len(column.values) < _SHORT * len(column):
        shifts = np.repeat(whole.offsets[rows] - column.offsets[:-1], np.diff(column.offsets))
        whole.values[np.arange(len(shifts)) + shifts] = column.values
        return
    bounds = column.offsets.tolist()
    for to, start, stop in zip(whole.offsets[rows].tolist(), bounds, bounds[1:], strict=False):
        whole.values[to : to + stop - start] = column.values[start:stop]
