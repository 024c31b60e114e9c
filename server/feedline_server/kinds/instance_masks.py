"""A stack of masks, one for each object, of which each is dropped with its box."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline.wire.layout import Blank
from feedline_server.codecs import outlines
from feedline_server.codecs.libraries import BadImageError
from feedline_server.kernels.cpu.drawing import draw_outlines
from feedline_server.kernels.cpu.nearest import first_turn, move_nearest
from feedline_server.kinds.base import MisfitError
from feedline_server.kinds.boxes import kept_with_boxes
from feedline_server.kinds.spatial import ArrayFollower, SpatialKind
from feedline_server.schema import FILE, Field, hollow

# For a pixel: where it came from, and the steps of working that out.
_BYTES_TO_TURN = 48


class InstanceMasksFollower(ArrayFollower):
    def shapes_of(self, sizes: Array) -> Array:
        return np.insert(sizes[:, ::-1], 0, -1, axis=1)

    def check(self, values: Array) -> None:
        if values.shape[:1] != (0,) and values.ndim != 3:
            raise _misshapen(values)

    def decode(self, data: bytes) -> Any:
        return outlines.unpacked(data) if data.startswith(outlines.MAGIC) else super().decode(data)

    def scratch_bytes(self, row: int, out: Array) -> int:
        if math.prod(self._shape_at(row)):
            return super().scratch_bytes(row, out)
        is_turned = first_turn(self.own_moves, row) < len(self.own_moves)
        return math.prod(out.shape[1:]) * (_BYTES_TO_TURN if is_turned else 1)

    def make(self, values: Any, row: int, out: Array) -> None:
        chosen = self._kept[self._kept_offsets[row] : self._kept_offsets[row + 1]]
        chosen = chosen - self._read_offsets[row]
        if isinstance(values, outlines.Outlines):
            _check_runs(values, self.sizes[row])
            if out.size:
                draw_outlines(values, chosen, self.sizes[row], self.own_moves, row, out)
        elif len(values) and not values.size:
            raise _misshapen(values)
        elif out.size:
            values = values[chosen]
            if (
                not np.can_cast(values.dtype, np.uint8)
                and (values.astype(np.uint8) != values).any()
            ):
                raise BadImageError("it holds other values than whole numbers from 0 to 255")
            move_nearest(values, self.own_moves, row, 0, out)

    def _blank(self, fixed: tuple[int, int] | None) -> Ragged | Blank:
        read = np.array([(*self._shape_at(row), 0)[0] for row in range(len(self.sizes))], np.int64)
        self._kept, counts = kept_with_boxes(self, read)
        self._read_offsets, self._kept_offsets = offsets_of(read), offsets_of(counts)
        shapes = np.column_stack([counts, self.out_sizes[:, ::-1]])
        shapes[list(self.scope.failures)] = (
            0  # Or all the later masks would be moved to close the gap.
        )
        return Ragged(Blank(self.dtype, (int(shapes.prod(axis=1).sum()),)), shapes)


def _misshapen(values: Array) -> BadImageError:
    return BadImageError(f"its shape is {values.shape}, not (objects, height, width)")


def _check_runs(own: outlines.Outlines, size: Array) -> None:
    stated = own.parts[:, outlines.WIDTH : outlines.HEIGHT + 1]
    for number, width, height, _, _ in own.parts[stated.any(axis=1) & (stated != size).any(axis=1)]:
        raise BadImageError(
            f"the RLE of its annotation number {number + 1} is {width} by {height}, and the image "
            f"{size[0]} by {size[1]}. It must have the size of the image that it was drawn on"
        )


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

    def outline(self, data: bytes, exif: bool) -> Array | None:
        """Outlines have no size of their own, and take their image's."""
        if data.startswith(outlines.MAGIC):
            return hollow((outlines.unpacked(data).objects, 0, 0), np.uint8)
        return super().outline(data, exif)
