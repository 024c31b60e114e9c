"""Puts the rows that several readers gave into one column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.fields import Array, Csr, Ragged, offsets_of
from feedline.wire import layout
from feedline.wire.layout import Listed
from feedline.wire.rows import gather, places_of_items
from feedline_server.jit.native import copy_runs
from feedline_server.storage.blobs import Blobs, Marks
from feedline_server.types.base import Encoding, Field, List
from feedline_server.types.boxes import MixedBoxes


def merged(field: Field, pieces: Sequence[Any], places: Sequence[Array]) -> Any:
    """Each piece's rows go to its places, which together name each row once."""
    if isinstance(field.type, List):
        counts, item_places = places_of_items(pieces, places)
        return Listed(merged(field.item, [each.items for each in pieces], item_places), counts)
    count, forms = sum(map(len, places)), set(map(type, pieces))
    if field.encoding == Encoding.MIXED:
        encodings = np.concatenate([each.encodings for each in pieces])
        order = np.concatenate(places).argsort()
        return MixedBoxes(_merged_ragged(field, pieces, places), encodings[order])
    if forms == {Blobs}:
        return pieces[0] if len(pieces) == 1 else merged_blobs(pieces, places)
    if forms == {Csr}:
        packed = gather([{"": each} for each in pieces], places, lambda n: np.empty(n, np.uint8))
        return layout.unpack(*packed)[""]
    if forms == {Ragged} and field.encoding != Encoding.FILE:
        return _merged_ragged(field, pieces, places)
    if forms == {np.ndarray} and not field.is_ragged:
        dense = np.empty((count, *field.shape), field.dtype)
        for piece, rows in zip(pieces, places, strict=True):
            dense[rows] = piece
        return dense
    listed: list[Any] = [None] * count
    for piece, rows in zip(pieces, places, strict=True):
        for row, value in zip(rows.tolist(), piece, strict=True):
            listed[row] = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    return listed


def as_mixed_boxes(field: Field, column: Any, failures: dict[int, str]) -> MixedBoxes:
    """`field` is that of the reader that gave the column."""
    if isinstance(column, MixedBoxes):
        return column
    if not field.encoding:
        rows = [np.asarray(each, np.float32) for each in column]
        for row, boxes in enumerate(rows):
            if boxes.size % 4 or (boxes.size and boxes.shape[1:] not in ((), (4,))):
                failures.setdefault(row, f"its {field.name} are {boxes.shape}, not (boxes, 4)")
                rows[row] = boxes[:0]
        shapes = np.array([(each.size // 4, 4) for each in rows], np.int64).reshape(-1, 2)
        column = Ragged(np.concatenate([[], *map(np.ravel, rows)]), shapes)
    return MixedBoxes(column, np.full(len(column), field.encoding))


def rounded_rows(column: Any, dtype: np.dtype[Any]) -> list[int]:
    """The rows that have a whole number which this type of float does not hold."""
    exact = 2 ** (np.finfo(dtype).nmant + 1)
    values = column.values if isinstance(column, Ragged) else column
    if isinstance(values, np.ndarray) and not ((values > exact) | (values < -exact)).any():
        return []
    rows = map(np.asarray, column)
    return [n for n, each in enumerate(rows) if each.astype(dtype).tolist() != each.tolist()]


def merged_blobs(pieces: Sequence[Blobs], places: Sequence[Array]) -> Blobs:
    order = np.concatenate(places).argsort()
    addresses = np.concatenate([each.addresses for each in pieces])[order]
    blobs = Blobs.copied_from(addresses, np.concatenate([each.sizes for each in pieces])[order])
    if any(each.marks for each in pieces):
        spans = [p.marks.spans if p.marks else np.zeros((len(p), 2), np.int64) for p in pieces]
        blobs.marks = Marks(np.concatenate(spans)[order], [each.marks for each in pieces])
    return blobs


def _merged_ragged(field: Field, pieces: Sequence[Ragged], places: Sequence[Array]) -> Ragged:
    order, width = np.concatenate(places).argsort(), field.dtype.itemsize
    values = np.concatenate([each.values for each in pieces], dtype=field.dtype, casting="unsafe")
    shapes = np.concatenate([each.shapes for each in pieces])
    sizes, out = shapes.prod(axis=1) * width, np.empty_like(values)
    copy_runs(values.ctypes.data + offsets_of(sizes)[order], sizes[order], out.view(np.uint8))
    return Ragged(out, shapes[order])
