"""Boxes: x0, y0, x1 and y1, in pixels of the first spatial field."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline_server.kinds.base import (
    Follower,
    Kind,
    MisfitError,
    Scope,
    converted_rows,
    holds_bytes,
)
from feedline_server.kinds.spatial import refuse_larger_frame
from feedline_server.plan import affine
from feedline_server.plan.geometry import Affine, Flip, GeometryPlan, Reframe, Resize, SpatialMove
from feedline_server.schema import ANNOTATED, MIXED, SHARES, Field, MixedBoxes, Stored


class BoxesFollower(Follower):
    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        super().__init__(field, column, scope)
        assert isinstance(column, Ragged)
        # Shape (boxes, 2, 2): x0, y0, then x1, y1.
        self._corners = column.values.astype(np.float64).reshape(-1, 2, 2)
        self.read_counts = column.shapes[:, 0]
        # Each box's row in the batch, and its place among the boxes that were read.
        self._rows = np.repeat(np.arange(len(column)), self.read_counts)
        self._kept = np.arange(len(self._rows))
        self._followed = 0
        self._frames = self.geometry.sizes
        if field.encoding == SHARES:
            self._corners *= self._for_each_box(self.geometry.sizes)
        # A user's boxes may be in any form, so they are left alone until an op moves them.
        if field.encoding in (SHARES, ANNOTATED):
            self._clip(self.geometry.sizes)
        elif field.encoding == MIXED:
            assert isinstance(column, MixedBoxes)
            encodings, sizes = column.encodings[:, None], self.geometry.sizes
            self._corners *= self._for_each_box(np.where(encodings == SHARES, sizes, 1))
            self._clip(sizes, spared=column.encodings[self._rows] == "")
        self._offer_to(self.geometry)

    def fork(self, scope: Scope) -> Follower:
        view = super().fork(scope)
        assert isinstance(view, BoxesFollower)
        view._offer_to(view.geometry)
        return view

    def _offer_to(self, geometry: GeometryPlan) -> None:
        geometry.boxes[self.field.name] = partial(BoxesFollower._so_far, weakref.proxy(self))

    def lay_out(self) -> Ragged:
        counts = self.survivors()[1]
        shapes = np.column_stack([counts, np.full_like(counts, 4)])
        return Ragged(self._corners.ravel().astype(self.field.dtype), shapes)

    def survivors(self) -> tuple[Array, Array]:
        """The places of the boxes that are left after all the moves, and each sample's count."""
        self._so_far()
        if self._followed:  # Rounding may have taken a corner just outside.
            self._clip(self.geometry.sizes)
        return self._kept, self._counts()

    @property
    def is_in_doubt(self) -> bool:
        return self.field.encoding not in (SHARES, ANNOTATED) and bool(self._moves_of_corners())

    def _moves_of_corners(self) -> list[SpatialMove]:
        return [move for move in self.moves if isinstance(move, Resize | Reframe | Flip | Affine)]

    def _refuse_other_forms(self) -> None:
        """One box shows the form of them all, though many of the others would pass for corners."""
        corners, rows, name = self._corners, self._rows, self.field.name
        is_fraction = ((corners > 0) & (corners < 1)).any(axis=(1, 2))
        is_in_pixels = np.isin(rows, rows[(corners > 1).any(axis=(1, 2))])
        is_inverted = (corners[:, 1] < corners[:, 0]).any(axis=1)
        is_sound = ~np.isin(rows, list(self.scope.failures))
        for is_odd, form in (
            (is_inverted, "x, y, width and height"),
            (is_fraction & ~is_in_pixels, "shares of the image's sides"),
        ):
            for box in np.flatnonzero(is_odd & is_sound)[:1]:
                self.scope.refuse(
                    int(rows[box]),
                    f"form of {name}",
                    f"its {name!r} include {corners[box].ravel().round(3).tolist()}, which looks "
                    f"like {form}. The ops take x0, y0, x1 and y1 in pixels, so convert them in a "
                    'Map before the ops, or `declare` them as "plain" to keep them as they are',
                )
        refuse_larger_frame(self, self._frames, corners[:, 1], rows)

    def _so_far(self) -> tuple[Array, Array]:
        moves = self._moves_of_corners()
        if not self._followed and self.is_in_doubt:
            self._refuse_other_forms()
        for move in moves[self._followed :]:
            self._follow(move)
        self._followed = len(moves)
        return self._corners, self._counts()

    def _follow(self, move: SpatialMove) -> None:
        match move:
            case Resize():
                self._corners = self._corners * self._for_each_box(move.after / move.before)
            case Reframe():
                if move.drops_by_centre:
                    centres, low = self._corners.mean(axis=1), move.corners[self._rows]
                    high = low + move.after[self._rows]
                    self._keep(((low < centres) & (centres < high)).all(axis=1))
                self._corners = self._corners - self._for_each_box(move.corners)
                self._clip(move.after)
            case Flip():
                opposite = self._for_each_box(move.before) - self._corners[:, ::-1]
                mirrored = self._for_each_box(move.mirrored)
                self._corners = np.where(mirrored, opposite, self._corners)
            case Affine():
                corners = affine.corners_of(self._corners[:, 0], self._corners[:, 1])
                corners = affine.mapped(move.maps[self._rows], corners)
                holding = np.stack([corners.min(axis=1), corners.max(axis=1)], axis=1)
                is_moved = move.chosen[self._rows]
                self._corners = np.where(is_moved[:, None, None], holding, self._corners)
                self._clip(move.after, spared=~is_moved)

    def _clip(self, sizes: Array, spared: Array | None = None) -> None:
        clipped = np.clip(self._corners, 0, self._for_each_box(sizes))
        delivered = clipped.astype(np.float32)
        is_kept = (delivered[:, 1] - delivered[:, 0]).min(axis=1) > 0
        if spared is not None:
            clipped[spared], is_kept = self._corners[spared], is_kept | spared
        self._corners = clipped
        self._keep(is_kept)

    def _keep(self, chosen: Array) -> None:
        self._corners, self._rows = self._corners[chosen], self._rows[chosen]
        self._kept = self._kept[chosen]

    def _counts(self) -> Array:
        return np.bincount(self._rows, minlength=len(self.read_counts))

    def _for_each_box(self, pairs: Array) -> Array:
        return pairs[self._rows, None]


def kept_with_boxes(follower: Follower, counts: Array) -> tuple[Array, Array]:
    """For a field with `counts[i]` entries in sample i: which are kept, and the counts then."""
    field, scope = follower.field, follower.scope
    boxes = scope.followers.get(field.follows or "")
    if not isinstance(boxes, BoxesFollower):
        return np.arange(counts.sum()), counts
    kept, kept_counts = boxes.survivors()
    if not (differs := counts != boxes.read_counts).any():
        return kept, kept_counts
    for row in np.flatnonzero(differs).tolist():
        scope.failures.setdefault(
            row,
            f"its {field.name} must have one entry for each of its {field.follows}, but they have "
            f"{counts[row]} and {boxes.read_counts[row]}",
        )
    rows = np.repeat(np.arange(len(counts)), kept_counts)
    shifts = offsets_of(counts) - offsets_of(boxes.read_counts)
    return (kept + shifts[rows])[~differs[rows]], kept_counts * ~differs


class Boxes(Kind):
    name = "boxes"
    varies = True
    takes_number_files = True
    follower = BoxesFollower

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if holds_bytes(field) or not all(map(_has_corners, probes)):
            raise MisfitError("boxes are an array of (boxes, 4): x0, y0, x1 and y1")
        return replace(field, dtype=np.dtype(np.float32), shape=(-1, 4))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.encoding in (SHARES, ANNOTATED, MIXED):  # It is in its final form.
            return column
        return converted_rows(field, column, failures, _corners_of)

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        return -1 if dtype.kind in "if" else 0


def _has_corners(values: Array) -> bool:
    """They may also be in one flat list."""
    return not values.size or values.shape[1:] == (4,) or (values.ndim, values.size % 4) == (1, 0)


def _corners_of(values: Array) -> Array:
    if not _has_corners(values):
        raise ValueError(f"have the shape {values.shape}, not (boxes, 4)")
    return values.reshape(-1, 4)
