"""Boxes, as x0, y0, x1 and y1 in the first field's pixels, and what has an entry for each."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import (
    BoxAligned,
    Encoding,
    Field,
    FieldType,
    MisfitError,
    Scope,
    SpatialColumn,
    Stored,
    TryIds,
    collated,
    converted_rows,
    geometric_among,
    holds_bytes,
    probe_ids,
    ragged_of,
)
from feedline_server.types.spatial import refuse_larger_frame


class MixedBoxes(Ragged):
    """`encodings` has each sample's: SHARES, ANNOTATED or NONE."""

    def __init__(self, boxes: Ragged, encodings: Array) -> None:
        super().__init__(boxes.values, boxes.shapes)
        self.encodings = encodings


class BoxesColumn(SpatialColumn):
    def __init__(
        self, field: Field, column: Stored, scope: Scope, visibility: Array | None = None
    ) -> None:
        super().__init__(field, column, scope)
        assert isinstance(column, Ragged)
        # Shape (boxes, 2, 2): x0, y0, then x1, y1.
        self._corners = column.values.astype(np.float64).reshape(-1, 2, 2)
        self.read_counts = column.shapes[:, 0]
        # Each box's row in the batch, and its place among the boxes that were read.
        self._rows = np.repeat(np.arange(len(column)), self.read_counts)
        self._kept = np.arange(len(self._rows))
        # For each box, the share of its area that the transforms have not cut off.
        self.visibility: Array = np.ones(len(self._rows))
        # How many transforms it has followed, and had followed when it was last clipped.
        self._followed = self._settled = 0
        self._frames = self.geometry.sizes
        if field.encoding == Encoding.SHARES:
            self._corners *= self._for_each_box(self.geometry.sizes)
        # A user's boxes may be in any form, so they are left alone until an op moves them.
        if field.encoding in (Encoding.SHARES, Encoding.ANNOTATED):
            self._clip(self.geometry.sizes)
        elif field.encoding == Encoding.MIXED:
            assert isinstance(column, MixedBoxes)
            encodings, sizes = column.encodings[:, None], self.geometry.sizes
            self._corners *= self._for_each_box(np.where(encodings == Encoding.SHARES, sizes, 1))
            self._clip(sizes, spared=column.encodings[self._rows] == Encoding.NONE)
        self.visibility = np.ones(len(self._kept)) if visibility is None else visibility[self._kept]
        self._offer_to(self.geometry)

    def fork(self, scope: Scope) -> SpatialColumn:
        view = super().fork(scope)
        assert isinstance(view, BoxesColumn)
        view._offer_to(view.geometry)
        return view

    def _offer_to(self, geometry: TransformPlan) -> None:
        geometry.boxes[self.field.name] = partial(BoxesColumn._so_far, weakref.proxy(self))

    def lay_out(self) -> Ragged:
        counts = self.survivors()[1]
        shapes = np.column_stack([counts, np.full_like(counts, 4)])
        return Ragged(self._corners.ravel().astype(self.field.dtype), shapes)

    def survivors(self) -> tuple[Array, Array]:
        """The places of the boxes that are left at the end, and each sample's count."""
        self._so_far()
        if self._followed > self._settled:  # Rounding may have taken a corner just outside.
            self._clip(self.geometry.sizes)
            self._settled = self._followed
        return self._kept, self._counts()

    def sift(self, keeps: Callable[[Array, Array], Array], is_active: Array) -> None:
        """`keeps` takes each box's width and height as they would be sent, and its visibility."""
        if not self._followed and not self._is_known():
            self._refuse_other_forms()
        self.survivors()
        delivered = self._corners.astype(np.float32)
        is_kept = keeps(delivered[:, 1] - delivered[:, 0], self.visibility)
        self._keep(is_kept | ~is_active[self._rows])

    def verified(self, field: Field, try_ids: TryIds, size: int) -> Field:
        for column in try_ids(probe_ids(size)) if self._is_in_doubt() else ():
            column.lay_out()
        return field

    def _is_in_doubt(self) -> bool:
        """Whether the ops move boxes whose form only the user knows."""
        return not self._is_known() and bool(geometric_among(self.transforms))

    def _is_known(self) -> bool:
        return self.field.encoding in (Encoding.SHARES, Encoding.ANNOTATED)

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
        transforms = geometric_among(self.transforms)
        if not self._followed and self._is_in_doubt():
            self._refuse_other_forms()
        for transform in transforms[self._followed :]:
            self._keep(transform.keeps_boxes(self._corners, self._rows))
            self._corners = transform.map_boxes(self._corners, self._rows)
            if transform.clipped.any():
                self._clip(transform.after, spared=~transform.clipped[self._rows])
        self._followed = len(transforms)
        return self._corners, self._counts()

    def _clip(self, sizes: Array, spared: Array | None = None) -> None:
        clipped = np.clip(self._corners, 0, self._for_each_box(sizes))
        delivered = clipped.astype(np.float32)
        is_kept = (delivered[:, 1] - delivered[:, 0]).min(axis=1) > 0
        if spared is not None:
            clipped[spared], is_kept = self._corners[spared], is_kept | spared
        before, after = _areas(self._corners), _areas(clipped)
        shares = np.divide(after, before, out=np.ones(len(before)), where=before > 0)
        self._corners, self.visibility = clipped, self.visibility * shares
        self._keep(is_kept)

    def _keep(self, chosen: Array) -> None:
        self._corners, self._rows = self._corners[chosen], self._rows[chosen]
        self._kept, self.visibility = self._kept[chosen], self.visibility[chosen]

    def _counts(self) -> Array:
        return np.bincount(self._rows, minlength=len(self.read_counts))

    def _for_each_box(self, pairs: Array) -> Array:
        return pairs[self._rows, None]


def _areas(corners: Array) -> Array:
    sides = corners[:, 1] - corners[:, 0]
    areas: Array = sides[:, 0] * sides[:, 1]
    return areas


def kept_with_boxes(owner: SpatialColumn, counts: Array) -> tuple[Array, Array]:
    """For a field with `counts[i]` entries in sample i: which are kept, and the counts then."""
    field, scope = owner.field, owner.scope
    boxes = scope.columns.get(field.follows or "")
    if not isinstance(boxes, BoxesColumn):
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


@dataclass(frozen=True)
class Boxes(FieldType):
    name = "boxes"
    varies = True
    takes_number_files = True
    has_place = True

    def attach(self, field: Field, column: Stored, scope: Scope) -> BoxesColumn:
        return BoxesColumn(field, column, scope)

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if holds_bytes(field) or not all(map(_has_corners, probes)):
            raise MisfitError("boxes are an array of (boxes, 4): x0, y0, x1 and y1")
        return replace(field, dtype=np.dtype(np.float32), shape=(-1, 4))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.encoding in (
            Encoding.SHARES,
            Encoding.ANNOTATED,
            Encoding.MIXED,
        ):  # It is in its final form.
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


class PerBoxColumn(SpatialColumn):
    def lay_out(self) -> Ragged:
        assert isinstance(self.column, Ragged)
        return with_boxes(self, self.column)


def with_boxes(owner: SpatialColumn, column: Ragged) -> Ragged:
    """The entries of the boxes that are left."""
    read, shapes = column.shapes[:, 0], column.shapes.copy()
    kept, shapes[:, 0] = kept_with_boxes(owner, read)
    if shapes.shape[1] == 1:
        return Ragged(column.values[kept], shapes)
    is_kept = np.zeros(offsets_of(read)[-1], bool)
    is_kept[kept] = True
    entry_sizes = np.repeat(shapes[:, 1:].prod(axis=1), read)
    return Ragged(column.values[np.repeat(is_kept, entry_sizes)], shapes)


@dataclass(frozen=True)
class PerBox(BoxAligned):
    name = "per-box"
    varies = True
    takes_number_files = True
    finds_boxes = "always"

    def attach(self, field: Field, column: Stored, scope: Scope) -> SpatialColumn | Stored:
        return column if self.follows is None else PerBoxColumn(field, column, scope)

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
