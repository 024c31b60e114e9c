"""A stack of masks, one for each object, of which each is dropped with its box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline.wire.layout import Blank
from feedline_server.codecs.libraries import BadImageError
from feedline_server.kernels.cpu.nearest import move_nearest
from feedline_server.kinds.base import MisfitError
from feedline_server.kinds.boxes import kept_with_boxes
from feedline_server.kinds.spatial import ArrayFollower, SpatialKind
from feedline_server.schema import FILE, Field


class InstanceMasksFollower(ArrayFollower):
    def shapes_of(self, sizes: Array) -> Array:
        return np.insert(sizes[:, ::-1], 0, -1, axis=1)

    def check(self, values: Array) -> None:
        if values.shape[:1] != (0,) and (values.ndim != 3 or not values.size):
            raise BadImageError(f"its shape is {values.shape}, not (objects, height, width)")

    def make(self, values: Array, row: int, out: Array) -> None:
        if not out.size:
            return
        chosen = self._kept[self._kept_offsets[row] : self._kept_offsets[row + 1]]
        values = values[chosen - self._read_offsets[row]]
        if not np.can_cast(values.dtype, np.uint8) and (values.astype(np.uint8) != values).any():
            raise BadImageError("it holds other values than whole numbers from 0 to 255")
        move_nearest(values, self.own_moves, row, 0, out)

    def _blank(self, fixed: tuple[int, int] | None) -> Ragged | Blank:
        read = np.array([(*self._shape_at(row), 0)[0] for row in range(len(self.sizes))], np.int64)
        self._kept, counts = kept_with_boxes(self, read)
        self._read_offsets, self._kept_offsets = offsets_of(read), offsets_of(counts)
        shapes = np.column_stack([counts, self.out_sizes[:, ::-1]])
        return Ragged(Blank(self.dtype, (int(shapes.prod(axis=1).sum()),)), shapes)


class InstanceMasks(SpatialKind):
    name = "instance-masks"
    varies = True
    of_boxes = "if it fits"
    follower = InstanceMasksFollower
    height_axis = 1

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        if field.encoding != FILE and any(each.size and each.ndim != 3 for each in probes):
            raise MisfitError("instance masks are an array of (objects, height, width)")
        return replace(field, dtype=np.dtype(np.uint8), shape=(-1, -1, -1))
