"""Puts the rows that several readers gave into one column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.fields import Array, Csr, Ragged, offsets_of
from feedline.wire import layout
from feedline.wire.rows import gather
from feedline_server.jit.native import copy_runs
from feedline_server.schema import FILE, Field, Stored
from feedline_server.storage.blobs import Blobs, Marks


def merged(field: Field, pieces: Sequence[Any], places: Sequence[Array]) -> Stored:
    """Each piece's rows go to its places, which together name each row once."""
    count, forms = sum(map(len, places)), set(map(type, pieces))
    if forms == {Blobs}:
        return pieces[0] if len(pieces) == 1 else merged_blobs(pieces, places)
    if forms == {Csr}:
        packed = gather([{"": each} for each in pieces], places, lambda n: np.empty(n, np.uint8))
        return layout.unpack(*packed)[""]
    if forms == {Ragged} and field.encoding != FILE:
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
