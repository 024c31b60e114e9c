"""Keypoints: x, y and visibility for each joint of each object, in the same pixels as boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mode

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged
from feedline_server.system.refusing import refuse
from feedline_server.transforms.base import Flip, SpatialTransform
from feedline_server.types.base import (
    BoxAligned,
    Declared,
    Field,
    MisfitError,
    Scope,
    SpatialColumn,
    Stored,
    converted_rows,
    geometric_among,
    holds_bytes,
)
from feedline_server.types.boxes import with_boxes
from feedline_server.types.spatial import refuse_larger_frame

_FORM = "(objects, joints, 3) of x, y and visibility"


class KeypointsColumn(SpatialColumn):
    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        super().__init__(field, column, scope)
        self._frames = self.geometry.sizes

    def field_after(self) -> Field:
        flips = [
            transform.origin.op for transform in self.transforms if isinstance(transform, Flip)
        ]
        if flips and self.field.type_as(Keypoints).flip_pairs is None:
            name = self.field.name
            problem = (
                f"{flips[0]} cannot swap the left and right of {name!r}, as its categories have "
                "them in different places, or its YAML file has no flip_idx. Leave flips out, or "
                "`declare` them with "
                f"flip_pairs={{{name!r}: ...}}"
            )
            refuse(SpecError(problem), f"pairs of {name}")
        return super().field_after()

    def lay_out(self) -> Ragged:
        assert isinstance(self.column, Ragged)
        column, joints = with_boxes(self, self.column), self.field.shape[1]
        rows = np.repeat(np.arange(len(column)), column.shapes[:, 0])
        points = column.values.astype(np.float64).reshape(len(rows), joints, 3)
        # COCO writes a point that nobody has labelled as three zeros, and so it stays.
        is_labelled, opposites = points.any(axis=2), np.arange(joints)
        for one, other in self.field.type_as(Keypoints).flip_pairs or ():
            opposites[[one, other]] = other, one
        if any(isinstance(transform, SpatialTransform) for transform in self.transforms):
            reach = (points[..., :2] * (points[..., 2:] > 0)).max(axis=1, initial=0)
            refuse_larger_frame(self, self._frames, reach, rows)
        for transform in geometric_among(self.transforms):
            points[..., :2] = transform.map_points(points[..., :2], rows)
            points[..., 2] *= transform.shows_points(points[..., :2], rows)
            # A mirror along either axis turns a left hand into a right hand.
            swapped = (np.linalg.det(transform.matrices) < 0)[rows]
            points[swapped] = points[swapped][:, opposites]
            is_labelled[swapped] = is_labelled[swapped][:, opposites]
        points[~is_labelled] = 0
        return Ragged(points.astype(np.float32).ravel(), column.shapes)


@dataclass(frozen=True)
class Keypoints(BoxAligned):
    name = "keypoints"
    varies = True
    takes_number_files = True
    has_place = True
    finds_boxes = "if it fits"
    # None if they differ from object to object, so that no flip can be right.
    flip_pairs: tuple[tuple[int, int], ...] | None = ()
    # Identifies the joints' names, where the source states them.
    joints: str = ""

    @classmethod
    def from_declaration(cls, declared: Declared, stored: Field) -> Keypoints:
        return cls(declared.flip_pairs)

    def declaration(self, field: Field) -> Declared:
        return super().declaration(field)._replace(flip_pairs=self.flip_pairs)

    def attach(self, field: Field, column: Stored, scope: Scope) -> KeypointsColumn:
        return KeypointsColumn(field, column, scope)

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        shapes = [_shape_of(each) for each in probes if each.size or each.ndim == 3]
        if not shapes or not all(shapes) or holds_bytes(field):
            raise MisfitError(f"keypoints are an array of {_FORM}")
        joints = mode(shape[1] for shape in shapes)
        if (highest := max(map(max, self.flip_pairs or ()), default=-1)) >= joints:
            raise MisfitError(
                f"its flip_pairs name {highest}, and its joints are 0 to {joints - 1}"
            )
        return replace(field, dtype=np.dtype(np.float32), shape=(-1, joints, 3))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        return converted_rows(field, column, failures, partial(_points_of, field.shape[1]))


def objects_in(values: Array) -> int:
    return (*_shape_of(values), 0)[0] if values.size else 0


def _shape_of(values: Array) -> tuple[int, ...]:
    """Its objects, joints and numbers for a point. It is empty if these cannot be keypoints."""
    match values.shape:
        case (_, _, 2 | 3):
            return values.shape
        case (joints, 2 | 3 as width):
            return 1, joints, width
        case (*objects, flat) if len(objects) < 2 and flat % 3 == 0:  # As COCO's files have them.
            return (*objects, 1)[0], flat // 3, 3
    return ()


def _points_of(joints: int, values: Array) -> Array:
    """Points that come with no visibility are visible."""
    if (shape := _shape_of(values))[1:2] != (joints,):
        raise ValueError(f"have the shape {values.shape}, not {_FORM} with {joints} joints")
    points = np.ones((*shape[:2], 3), np.float32)
    points[..., : shape[2]] = values.reshape(shape)
    return points
