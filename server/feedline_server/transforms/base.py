"""The changes that ops make to a batch's pictures, with their parameters already drawn.

A geometric one is a 3 by 3 matrix and a clip for each sample. It maps points, boxes and pixels
itself, so a type of field needs no case for each transform.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from feedline.fields import Array
from feedline_server.transforms import affine, filters

Fill = tuple[float, float, float]
BLACK: Fill = (0.0, 0.0, 0.0)


def fill_of(levels: Sequence[float]) -> Fill:
    return levels[0], levels[len(levels) // 2], levels[-1]


class Origin(NamedTuple):
    """The op that made a transform, and the fields that it acts on."""

    op: str
    fields: tuple[str, ...]
    # Whether any of those is an image.
    has_images: bool = False


class Sampling(NamedTuple):
    """How a map makes a pixel of those around its place. It never antialiases."""

    # NEAREST, BILINEAR or BICUBIC, for all the samples or for each.
    filters: Array | int
    # None is black, which an image's edge fades into more slowly than into a stated fill.
    fill: Fill | None
    # As in Pillow, a pixel is either all of the image or all fill. Otherwise the edge fades, as
    # torchvision's does for a tensor. A bicubic filter needs this.
    has_hard_edge: bool = False


class Normalization(NamedTuple):
    # None keeps the levels, and only lays them out.
    mean: tuple[float, ...] | None
    std: tuple[float, ...]
    dtype: np.dtype[Any]
    # Whether the channels come first.
    planar: bool


_Self = TypeVar("_Self", bound="_Transform")
_Spatial = TypeVar("_Spatial", bound="SpatialTransform")


@dataclass
class _Transform:
    origin: Origin

    def of_rows(self: _Self, rows: Array) -> _Self:
        """The same for a batch of these samples. Each of its arrays has a row for each."""
        arrays: Any = {name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)


@dataclass
class SpatialTransform(_Transform):
    """It depends on where pixels are. Its arrays hold an x and a y for each sample."""

    # The width and height.
    before: Array
    after: Array

    def scaled(self: _Spatial, multiples: Array) -> _Spatial:
        """The same for a field whose sides are these multiples of the first field's."""
        return replace(self, before=self.before * multiples, after=self.after * multiples)


@dataclass
class Geometric(SpatialTransform):
    """It moves pixels. In its methods, `rows` has the sample of each object."""

    @property
    def matrices(self) -> Array:
        """Shape (samples, 3, 3): from a point (x, y, 1) before it to that point after it."""
        raise NotImplementedError

    @property
    def clipped(self) -> Array:
        """For each sample, whether what falls outside the new frame is cut off."""
        return np.zeros(len(self.before), bool)

    def map_points(self, points: Array, rows: Array) -> Array:
        """`points` is (objects, any number, 2)."""
        return affine.projected(self.matrices[rows], points)

    def shows_points(self, mapped: Array, rows: Array) -> Array:
        """Whether each of the points that `map_points` gave is still in the picture."""
        is_inside = (mapped > -1e-6) & (mapped < self.after[rows, None] + 1e-6)
        return np.asarray(is_inside.all(axis=2) | ~self.clipped[rows, None])

    def keeps_boxes(self, corners: Array, rows: Array) -> Array:
        """For boxes as they are before it. The clip drops those that end up outside anyway."""
        return np.ones(len(rows), bool)

    def map_boxes(self, corners: Array, rows: Array) -> Array:
        """Takes and gives (boxes, 2, 2). Each new box is the least that holds the old one."""
        mapped = self.map_points(affine.corners_of(corners[:, 0], corners[:, 1]), rows)
        return np.stack([mapped.min(axis=1), mapped.max(axis=1)], axis=1)

    def is_separable(self, row: int) -> bool:
        """Whether it keeps this sample's rows and columns apart, and in order or in reverse."""
        return True

    def source_indices(self, row: int, axis: int, indices: Array) -> Array:
        """Where it is separable: the nearest input index for each output index along an axis."""
        raise NotImplementedError

    def source_pixels(self, row: int, x: Array, y: Array) -> tuple[Array, Array, Array]:
        """The nearest input pixel for each output pixel, and whether that is in the picture."""
        x, y = self.source_indices(row, 0, x), self.source_indices(row, 1, y)
        return self._with_inside(row, x, y)

    def _with_inside(self, row: int, x: Array, y: Array) -> tuple[Array, Array, Array]:
        width, height = self.before[row]
        return x, y, (x >= 0) & (x < width) & (y >= 0) & (y < height)


@dataclass
class Resize(Geometric):
    # For each sample, one of those in transforms/filters.py.
    filters: Array
    # These follow from the pipeline alone: whether it copies pixels, and whether it makes whole
    # levels along x before it goes along y, as Pillow does.
    is_nearest: bool
    is_by_axis: bool

    @property
    def matrices(self) -> Array:
        return affine.scaling(self.after / self.before, 0)

    def source_indices(self, row: int, axis: int, indices: Array) -> Array:
        scaled: Array = (indices + 0.5) * int(self.before[row, axis]) / int(self.after[row, axis])
        return scaled.astype(np.int64)


@dataclass
class CropOrPad(Geometric):
    """With no `fill` and no `edge`, the new frame lies inside the old one."""

    corners: Array
    fill: Fill | None
    # Whether a box is dropped when its centre is outside, and not only when all of it is.
    drops_by_centre: bool
    # In place of a fill: the filter that continues the picture past its edges.
    edge: int | None = None

    @property
    def matrices(self) -> Array:
        return affine.scaling(np.ones(self.corners.shape), -self.corners)

    @property
    def clipped(self) -> Array:
        return np.ones(len(self.before), bool)

    def scaled(self, multiples: Array) -> CropOrPad:
        return replace(super().scaled(multiples), corners=self.corners * multiples)

    def shows_points(self, mapped: Array, rows: Array) -> Array:
        """A point on the far edge is outside, unless that edge was the far edge before as well."""
        sizes = self.after[rows, None]
        is_uncut = (self.corners + self.after >= self.before)[rows, None]
        is_before_edge = (mapped < sizes) | (is_uncut & np.isclose(mapped, sizes, 1e-9))
        is_unchanged = ((self.corners == 0) & (self.after == self.before)).all(axis=1)[rows, None]
        return np.asarray(((mapped >= 0) & is_before_edge).all(axis=2) | is_unchanged)

    def keeps_boxes(self, corners: Array, rows: Array) -> Array:
        if not self.drops_by_centre:
            return super().keeps_boxes(corners, rows)
        centres, low = corners.mean(axis=1), self.corners[rows]
        return np.asarray(((low < centres) & (centres < low + self.after[rows])).all(axis=1))

    def is_separable(self, row: int) -> bool:
        return self.edge is None

    def source_indices(self, row: int, axis: int, indices: Array) -> Array:
        shifted = indices + int(self.corners[row, axis])
        if self.edge is not None:
            shifted = filters.continued(shifted, int(self.before[row, axis]), self.edge)
        return shifted


@dataclass
class Flip(Geometric):
    # Whether each sample is mirrored along x, and along y.
    mirrored: Array

    @property
    def matrices(self) -> Array:
        return affine.scaling(np.where(self.mirrored, -1, 1), self.before * self.mirrored)

    def source_indices(self, row: int, axis: int, indices: Array) -> Array:
        return int(self.before[row, axis]) - 1 - indices if self.mirrored[row, axis] else indices


@dataclass
class Affine(Geometric):
    """Turns, shears, scales, shifts and tilts the `chosen` samples. The others stay as they are."""

    chosen: Array
    # Shape (samples, 3, 3).
    maps: Array
    # As in `Sampling`.
    filters: Array
    fill: Fill | None
    has_hard_edge: bool
    # These follow from the pipeline alone: whether the maps may tilt, and whether they only scale
    # and shift, bilinearly and with a hard edge, so that a resize's kernel can make them.
    is_projective: bool = False
    is_zoom: bool = False

    @property
    def matrices(self) -> Array:
        return self.maps

    @property
    def clipped(self) -> Array:
        return self.chosen

    def scaled(self, multiples: Array) -> Affine:
        maps = self.maps.copy()
        maps[:, :2] *= multiples[:, :, None]
        maps[:, :, :2] /= multiples[:, None]
        return replace(super().scaled(multiples), maps=maps)

    def is_separable(self, row: int) -> bool:
        return self.is_zoom or not self.chosen[row]

    def source_indices(self, row: int, axis: int, indices: Array) -> Array:
        if not self.chosen[row]:
            return indices
        lookup = affine.lookups_of(self.maps[row, None])[0, axis]
        picks: Array = lookup[axis] * indices + lookup[2] >> affine.PLACES
        return picks

    def source_places(self, row: int, x: Array, y: Array) -> tuple[Array, Array]:
        """Where the centres of these output pixels came from, with PLACES binary places."""
        find = affine.projected_back if self.is_projective else affine.looked_up
        return find(self.maps[row], x, y)

    def source_pixels(self, row: int, x: Array, y: Array) -> tuple[Array, Array, Array]:
        x, y = self.source_places(row, x, y)
        return self._with_inside(row, x >> affine.PLACES, y >> affine.PLACES)


@dataclass
class Erase(SpatialTransform):
    corners: Array
    sizes: Array
    fill: Fill | None
    # In place of a fill, the seed of each sample's noise. None of them is 0.
    seeds: Array | None
    # Whether all its pixels have the same noise.
    is_flat: bool = False
    # Its place among the holes that one op makes.
    number: int = 0

    def scaled(self, multiples: Array) -> Erase:
        whole = super().scaled(multiples)
        return replace(whole, corners=self.corners * multiples, sizes=self.sizes * multiples)


@dataclass
class Recolour(_Transform):
    # For each sample: one of the changes in kernels/changes.py, and its one or three amounts.
    changes: Array
    amounts: Array
    # The width and height of a blur.
    size: tuple[int, int]


@dataclass
class Normalize(_Transform):
    normalization: Normalization


@dataclass
class PickFrames(_Transform):
    # Shape (samples, frames): which it keeps of those that each sample has. -1 is the frame that
    # is still on show as its span begins.
    numbers: Array


Transform: TypeAlias = (
    Resize | CropOrPad | Flip | Affine | Erase | Recolour | Normalize | PickFrames
)


def unhandled(transform: NoReturn) -> NoReturn:
    """Ends a `match`, so that the type checker finds a transform that has no case in it."""
    raise TypeError(f"no case for {type(transform).__name__}")
