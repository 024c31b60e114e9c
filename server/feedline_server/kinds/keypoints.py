"""Keypoints: x, y and visibility for each joint of each object, in the same pixels as boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import mode

import numpy as np

from feedline.fields import Array, Ragged
from feedline_server.kinds.base import Follower, Kind, MisfitError, converted_rows
from feedline_server.kinds.per_box import with_boxes
from feedline_server.plan.geometry import Flip, Reframe, Resize
from feedline_server.schema import Field, Stored

_FORM = "(objects, joints, 3) of x, y and visibility"


class KeypointsFollower(Follower):
    def plan(self) -> Ragged:
        assert isinstance(self.column, Ragged)
        column, joints = with_boxes(self, self.column), self.field.shape[1]
        rows = np.repeat(np.arange(len(column)), column.shapes[:, 0])
        points = column.values.astype(np.float64).reshape(len(rows), joints, 3)
        # COCO writes a point that nobody has labelled as three zeros, and so it stays.
        is_labelled, opposites = points.any(axis=2), np.arange(joints)
        for one, other in self.field.flip_pairs:
            opposites[[one, other]] = other, one
        for move in self.moves:
            places = points[..., :2]
            match move:
                case Resize():
                    places *= (move.after / move.before)[rows, None]
                case Reframe():
                    places -= move.corners[rows, None]
                    points[..., 2] *= _is_inside(places, move, rows)
                case Flip():
                    mirrored = move.mirrored[rows]
                    np.copyto(places, move.before[rows, None] - places, where=mirrored[:, None])
                    # A mirror along either axis turns a left hand into a right hand.
                    swapped = mirrored[:, 0] != mirrored[:, 1]
                    points[swapped] = points[swapped][:, opposites]
                    is_labelled[swapped] = is_labelled[swapped][:, opposites]
        points[~is_labelled] = 0
        return Ragged(points.astype(np.float32).ravel(), column.shapes)


def _is_inside(places: Array, move: Reframe, rows: Array) -> Array:
    """A point on the far edge is outside, unless that edge was the far edge before as well."""
    sizes, is_uncut = move.after[rows, None], (move.corners + move.after >= move.before)[rows, None]
    is_before_edge = (places < sizes) | (is_uncut & np.isclose(places, sizes, 1e-9))
    return np.asarray(((places >= 0) & is_before_edge).all(axis=2))


class Keypoints(Kind):
    name = "keypoints"
    varies = True
    of_boxes = "if it fits"
    follower = KeypointsFollower

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        shapes = [each.shape for each in probes if each.size or each.ndim == 3]
        if not shapes or any(len(s) not in (2, 3) or s[-1] not in (2, 3) for s in shapes):
            raise MisfitError(f"keypoints are an array of {_FORM}")
        joints = mode(shape[-2] for shape in shapes)
        if (highest := max(map(max, field.flip_pairs), default=-1)) >= joints:
            raise MisfitError(f"its flip_pairs name {highest}, but its {joints} count from 0")
        return replace(field, dtype=np.dtype(np.float32), shape=(-1, joints, 3))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        return converted_rows(field, column, failures, partial(_points_of, field.shape[1]))


def _points_of(joints: int, values: Array) -> Array:
    """One object may come without the first axis. Points with no visibility are visible."""
    if values.ndim not in (2, 3) or values.shape[-2:] not in ((joints, 2), (joints, 3)):
        raise ValueError(f"have the shape {values.shape}, not {_FORM} with {joints} joints")
    points = np.ones((values.size // (joints * values.shape[-1]), joints, 3), np.float32)
    points[..., : values.shape[-1]] = values
    return points
