"""Batches of one bucket. They travel as ragged columns, since a response holds several steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged
from feedline.v1 import worker_pb2 as pb


def bucketed_among(fields: Sequence[pb.Field]) -> list[pb.Field]:
    """Those that are dense in each batch, and whose shape differs between batches."""
    return [each for each in fields if each.form == pb.FORM_DENSE and -1 in each.shape]


def stacked(
    columns: Mapping[str, Any], fields: Sequence[pb.Field], ids: Array, size: Sequence[int]
) -> dict[str, Array]:
    """`size` is the height and width of the batch's bucket, for a batch with no sound sample."""
    return {each.name: _stacked(columns[each.name], each, ids, size) for each in fields}


def _stacked(column: Ragged, field: pb.Field, ids: Array, size: Sequence[int]) -> Array:
    # A bad sample's row is empty.
    rows = np.flatnonzero(column.shapes.all(axis=1))
    if not len(rows):
        shape = np.array(field.shape)
        shape[shape < 0] = np.resize(size, np.count_nonzero(shape < 0))
        return np.zeros((len(column), *shape), field.dtype)
    shape = column.shapes[rows[0]]
    if len(odd := rows[(column.shapes[rows] != shape).any(axis=1)]):
        raise SpecError(
            f"samples {ids[rows[0]]} and {ids[odd[0]]} are of one bucket, but their {field.name} "
            f"have the shapes {tuple(shape.tolist())} and {tuple(column.shapes[odd[0]].tolist())}. "
            "A Dataset must give a sample the same size each time, and a Map must give one shape "
            "to all the samples of a bucket"
        )
    dense: Array = (
        column.values.reshape(len(rows), *shape) if len(rows) == len(column) else column.to_padded()
    )
    return dense
