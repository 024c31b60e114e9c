"""The ops of YOLO's recipes: letterboxes, mosaics, and dropping the slivers that crops leave."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, below
from feedline_server.ops.base import GeometricOp, Objections, PlannedOp, Scene
from feedline_server.transforms.base import fill_of
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Schema, of_type
from feedline_server.types.boxes import Boxes, BoxesColumn
from feedline_server.types.spatial import PixelType, normalization_of, spatial_fields
from feedline_server.types.video import Video

# A box that no crop has cut may still lose this much to rounding.
_ROUNDING = 1e-6


class Letterbox(GeometricOp[pb.Letterbox]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        size = _fit_inside(geometry, self.arguments.size)
        margins = (size - geometry.sizes) // 2
        geometry.crop_or_pad(-margins, size, fill_of(self.arguments.fill))


class Mosaic(GeometricOp[pb.Mosaic]):
    """It only says where the tiles go. The engine finds the other three, and joins the columns."""

    is_random = True

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        moved = super().acts_on(schema, objections)
        for name in spatial_fields(schema):
            if isinstance(schema[name].type, Video):
                raise SpecError(f"Mosaic cannot act on the video {name!r}")
            if normalization_of(schema[name]):
                raise SpecError(f"Normalize must come after Mosaic, for {name!r}")
            if schema[name].type_as(PixelType).multiple is None:
                raise SpecError(
                    f"Mosaic needs {name!r} to be the same multiple of the first field's size in "
                    "every sample; bring them to one size in a Map"
                )
        self.fill = fill_of(self.arguments.fill)
        self.canvas = 2 * _width_height(self.arguments.size)
        # The ops before it in any RandomApply that holds it, which its other tiles need too.
        self.earlier: list[PlannedOp[Any]] = []
        return moved

    def apply(self, geometry: TransformPlan, draws: Draws, scene: Scene | None = None) -> None:
        assert scene is not None
        scene.make_mosaic(self, draws)

    def centres(self, draws: Draws) -> Array:
        centres: Array = self.canvas // 4 + below(draws.uniform(2), self.canvas // 2 + 1)
        return centres

    def place(self, geometry: TransformPlan, centres: Array, quarters: Array) -> Array:
        """Puts each image alone on a canvas, and gives the two corners of what it covers there.

        The quarters count from 0 at the top left, row by row.
        """
        geometry.origin = self.origin
        _fit_inside(geometry, self.arguments.size)
        sizes, is_active = geometry.sizes, geometry.active[:, None]
        is_before = np.column_stack([quarters % 2 == 0, quarters < 2])
        corners = (centres - sizes * is_before) * is_active
        geometry.crop_or_pad(-corners, self.canvas, self.fill)
        return np.stack([corners.clip(0), np.minimum(corners + sizes, geometry.sizes)], axis=1)


class FilterBoxes(GeometricOp[pb.FilterBoxes]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if not (boxes := of_type(schema, Boxes)):
            raise self.lacks("a source with boxes", schema)
        super().acts_on(schema, objections)  # It refuses a list that would be left unfiltered.
        return boxes

    def apply(self, geometry: TransformPlan, draws: Draws, scene: Scene | None = None) -> None:
        assert scene is not None
        for name in self.fields:
            boxes: BoxesColumn = scene.columns[name]
            boxes.sift(self._keeps, geometry.active)

    def _keeps(self, sides: Array, visibility: Array) -> Array:
        op, shorter = self.arguments, sides.min(axis=1)
        is_kept: Array = (shorter >= op.min_size) & (visibility >= op.min_visibility - _ROUNDING)
        if op.HasField("max_aspect_ratio"):
            is_kept &= sides.max(axis=1) <= op.max_aspect_ratio * shorter
        return is_kept


def _width_height(size: Sequence[int]) -> Array:
    return np.array([size[-1], size[0]], np.int64)


def _fit_inside(geometry: TransformPlan, size: Sequence[int]) -> Array:
    """Resizes to the nearest whole pixel. Gives `size` as a width and a height."""
    frame = _width_height(size)
    factors = (frame / geometry.sizes).min(axis=1, keepdims=True)
    geometry.resize(np.rint(geometry.sizes * factors).astype(np.int64).clip(1))
    return frame
