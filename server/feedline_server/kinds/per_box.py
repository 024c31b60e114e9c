"""Anything that has one entry for each box, and is dropped with that box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline_server.kinds.base import Follower, Kind, MisfitError, collated, ragged_of
from feedline_server.kinds.boxes import kept_with_boxes
from feedline_server.schema import Field, Stored


class PerBoxFollower(Follower):
    def lay_out(self) -> Ragged:
        assert isinstance(self.column, Ragged)
        return with_boxes(self, self.column)


def with_boxes(follower: Follower, column: Ragged) -> Ragged:
    """The entries of the boxes that are left."""
    read, shapes = column.shapes[:, 0], column.shapes.copy()
    kept, shapes[:, 0] = kept_with_boxes(follower, read)
    if shapes.shape[1] == 1:
        return Ragged(column.values[kept], shapes)
    is_kept = np.zeros(offsets_of(read)[-1], bool)
    is_kept[kept] = True
    entry_sizes = np.repeat(shapes[:, 1:].prod(axis=1), read)
    return Ragged(column.values[np.repeat(is_kept, entry_sizes)], shapes)


class PerBox(Kind):
    name = "per-box"
    varies = True
    takes_number_files = True
    of_boxes = "always"
    follower = PerBoxFollower

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if not field.shape:
            raise MisfitError("it must be a list, with one entry for each box")
        return replace(field, shape=(-1,) * len(field.shape))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if isinstance(column, np.ndarray):
            return ragged_of(list(column), field.dtype, len(field.shape))
        return collated(field, column)

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        return -1 if dtype.kind in "if" else 0
