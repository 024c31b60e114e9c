"""What the types that have a width and a height share."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline.fields import Array, Ragged
from feedline.v1.worker_pb2 import Lookup
from feedline.wire import limits
from feedline.wire.layout import Blank
from feedline_server.codecs.arrays import decode_array, hollow
from feedline_server.codecs.decode import LIBRARY_BYTES_PER_PIXEL
from feedline_server.codecs.libraries import BadImageError, reason_of
from feedline_server.kernels.backend import in_decoding_tasks
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.storage.blobs import Blobs
from feedline_server.system.refusing import Unsuited
from feedline_server.transforms.base import Normalization, Normalize, SpatialTransform, Transform
from feedline_server.transforms.plan import TransformPlan, fail
from feedline_server.types.base import (
    Encoding,
    Field,
    FieldType,
    MisfitError,
    Renderer,
    Scope,
    SpatialColumn,
    Stored,
    holds_bytes,
    of_type,
    rows_of,
)

# The multiple of a field whose size has nothing to do with the first field's.
UNRELATED = (0, 0)


@dataclass(frozen=True, kw_only=True)
class PixelType(FieldType):
    """Its column stays as it was read, a file or an array for each sample, until it is rendered."""

    has_place = True
    is_costly = True
    # Where the height is among a stored array's axes. The width comes next.
    height_axis: ClassVar[int] = 0
    # Its width and height, as multiples of the first such field's. None if they vary.
    multiple: tuple[int, int] | None = (1, 1)

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if not holds_bytes(field):
            return self.typed_as(field, field.dtype, field.shape, probes)
        field = replace(field, encoding=Encoding.FILE)
        return self.typed_as(field, np.result_type(np.uint8, *probes), (), probes)

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        """`dtype` and `shape` are those of the decoded values. For files the shape is empty."""
        raise NotImplementedError

    def outline(self, data: bytes, exif: bool) -> Array | None:
        return decode_array(data, exif, header_only=True, all_bands=False)

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.encoding != Encoding.FILE:
            return rows_of(column)
        if isinstance(column, Blobs):
            return column
        # In a mixture, some sources may give files and others pixels.
        rows: list[Any] = rows_of(column)
        if any(each.ndim > 1 for each in rows):
            return [each if each.ndim > 1 else each.tobytes() for each in rows]
        return Blobs.of(rows)

    def size_of(self, values: Array) -> tuple[int, int] | None:
        sides = values.shape[self.height_axis :][:2]
        return (sides[1], sides[0]) if len(sides) == 2 and all(sides) else None


@dataclass(frozen=True, kw_only=True)
class Picture(PixelType):
    """Its values are levels or measurements, which may be blended and normalized."""

    normalization: Normalization | None = None


@dataclass(frozen=True)
class Rgb(Picture):
    """The colour ops apply to it."""


def normalization_of(field: Field) -> Normalization | None:
    return field.type.normalization if isinstance(field.type, Picture) else None


def need_probes(probes: Sequence[Array]) -> None:
    if not probes:
        raise MisfitError(
            "none of the files that were tried can be read whole, as PNG, TIFF and .npy can"
        )


class PixelColumn(SpatialColumn):
    """A field whose size is a whole multiple of the first one's keeps that multiple."""

    def __init__(self, field: Field, column: Stored, scope: Scope, sizes: Array) -> None:
        """`sizes` is each sample's width and height as it was read."""
        self._stored_size = self._fixed_size_of(field)
        self._multiple = field.type_as(PixelType).multiple
        is_first = scope.geometry is None
        if is_first:
            scope.geometry = TransformPlan(sizes, scope.failures, self._stored_size)
        super().__init__(field, column, scope)
        self.sizes = sizes
        # The first field's sizes at the start. None if this is that field.
        self._frames = None if is_first else self.geometry.sizes

    def shapes_of(self, sizes: Array) -> Array:
        """The delivered shape for each width and height. It keeps a side of -1."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.field.dtype

    def field_after(self) -> Field:
        shape = self.shapes_of(np.array([self._fixed_size() or (-1, -1)]))[0].tolist()
        return replace(self.field, encoding=Encoding.NONE, dtype=self.dtype, shape=tuple(shape))

    def lay_out(self) -> Ragged | Blank:
        self.own_transforms, sizes = self._scaled_transforms()
        self.check_sizes(sizes)
        if fixed := self._fixed_size():
            self.out_sizes = np.tile(fixed, (len(sizes), 1))
        else:
            self.out_sizes = sizes.copy()
            self.out_sizes[list(self.scope.failures)] = 0
        return self._blank(fixed)

    def check_sizes(self, sizes: Array) -> None:
        """Fails the samples that would be too large to hold at these sizes."""
        fail(
            self.scope.failures,
            sizes.prod(axis=1, dtype=np.float64) > limits.PIXELS,
            sizes,
            f"the ops make it {{width}} by {{height}}, over the limit of {limits.PIXELS} pixels",
        )

    def _blank(self, fixed: tuple[int, int] | None) -> Ragged | Blank:
        if fixed:
            shape = self.shapes_of(np.array([fixed]))[0].tolist()
            return Blank(self.dtype, (len(self.sizes), *shape))
        shapes = self.shapes_of(self.out_sizes)
        return Ragged(Blank(self.dtype, (int(shapes.prod(axis=1).sum()),)), shapes)

    def _fixed_size_of(self, field: Field) -> tuple[int, int] | None:
        return None if field.is_ragged else (field.shape[1], field.shape[0])

    def _must_fit(self) -> bool:
        """Whether its size must be a multiple of the frame's.

        It must once an op moves it. Before that, only the first field and an undeclared mask must.
        """
        return (
            (not self.field.is_declared and self._multiple == (1, 1))
            or self.field.name == first_spatial(self.scope)
            or any(isinstance(transform, SpatialTransform) for transform in self.transforms)
        )

    def _fixed_size(self) -> tuple[int, int] | None:
        fixed, multiple = self.geometry.fixed_size, self._multiple
        if self._frames is None:
            return fixed
        if not self._must_fit():
            return self._stored_size
        if fixed is None or multiple is None or multiple == UNRELATED:
            return None
        return fixed[0] * multiple[0], fixed[1] * multiple[1]

    def _scaled_transforms(self) -> tuple[list[Transform], Array]:
        """Its transforms, and its sizes after them."""
        if self._frames is None:
            return self.transforms, self.geometry.sizes
        if not self._must_fit():
            return self.transforms, self.sizes
        multiples = self._checked_multiples(self._frames)
        self.sizes, transforms = self._frames * multiples, self.transforms
        if (multiples != 1).any():
            transforms = [
                m.scaled(multiples) if isinstance(m, SpatialTransform) else m for m in transforms
            ]
        return transforms, self.geometry.sizes * multiples

    def _checked_multiples(self, frames: Array) -> Array:
        name, first, failures = self.field.name, first_spatial(self.scope), self.scope.failures
        multiples: Array = np.maximum(self.sizes // frames, 1)
        if self._multiple not in (None, UNRELATED):
            multiples[:] = self._multiple
        for row in np.flatnonzero((frames * multiples != self.sizes).any(axis=1)).tolist():
            own, wanted = (" by ".join(map(str, each[row])) for each in (self.sizes, frames))
            if name == first:
                problem: str = Unsuited(
                    f"a Map made its {name} {own}, and the fields that it was not given are for "
                    f"{wanted}; add those to its fields="
                )
            else:
                problem = f"its {name} cannot be used: it is {own}, and the {first} {wanted}"
            failures.setdefault(row, problem)
        multiples[list(failures)] = 1
        return multiples


def first_spatial(scope: Scope) -> str:
    """The field whose size the ops' arguments, the boxes and the keypoints refer to."""
    return next(iter(spatial_fields(scope.schema)), "")


def refuse_larger_frame(column: SpatialColumn, frames: Array, points: Array, rows: Array) -> None:
    """Refuses points that lie far outside the first spatial field, beside a larger image."""
    scope, name = column.scope, column.field.name
    images = [
        n for n in of_type(scope.schema, Rgb) if scope.schema[n].type_as(Rgb).multiple != (1, 1)
    ]
    for row in rows[(points > 1.1 * frames[rows]).any(axis=1)][:1].tolist() if images else ():
        first = first_spatial(scope)
        scope.refuse(
            row,
            f"frame {name}",
            f"its {name!r} lie outside {first!r}, the first spatial field, in whose pixels they "
            f"must be. If they are in those of {images[0]!r}, scale them to {first!r} in a Map",
        )


def spatial_fields(schema: dict[str, Field]) -> list[str]:
    """In order, but for stacks of masks, which come last: an empty one has no size."""
    return sorted(of_type(schema, PixelType), key=lambda name: schema[name].type.varies)


class RgbColumn(PixelColumn):
    """For the types whose pixels the worker's backend makes."""

    # Whether it lays the pixels out as Normalize would, but leaves their values to the trainer.
    as_levels = False

    @property
    def transforms(self) -> list[Transform]:
        return [
            Normalize(
                transform.origin,
                transform.normalization._replace(mean=None, dtype=np.dtype(np.uint8)),
            )
            if self.as_levels and isinstance(transform, Normalize)
            else transform
            for transform in super().transforms
        ]

    @property
    def dtype(self) -> np.dtype[Any]:
        normalization = normalization_in(self.transforms)
        return normalization.dtype if normalization else self.field.dtype

    def field_after(self) -> Field:
        self.plan_of(self.transforms)  # It refuses what cannot be fused.
        return super().field_after().with_type(normalization=normalization_in(self.transforms))

    def lay_out(self) -> Ragged | Blank:
        blank = super().lay_out()
        self._plan = self.plan_of(self.own_transforms)
        for sizes in self._plan.sizes_between:
            self.check_sizes(sizes)
        return blank

    def lookup(self) -> Lookup | None:
        plan = self.plan_of(self.transforms)
        if not plan.is_looked_up:
            return None
        return Lookup(table=plan.finish.values.tobytes(), planar=plan.finish.planar)

    def plan_of(self, transforms: Sequence[Transform]) -> PixelPlan:
        return PixelPlan(self.sizes, transforms, self.field.name)


class ArrayColumn(PixelColumn):
    """For the types that are decoded whole and made on the CPU, whatever the backend."""

    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        items: Any = column
        self.field, self.scope = field, scope
        self._outlines = [self._outline(row, item) for row, item in enumerate(items)]
        absent = [(1, 1)] * len(items) if scope.geometry is None else scope.geometry.sizes.tolist()
        multiple = np.maximum(field.type_as(PixelType).multiple or 1, 1)
        sizes = [
            (values is not None and field.type_as(PixelType).size_of(values)) or multiple * size
            for values, size in zip(self._outlines, absent, strict=True)
        ]
        super().__init__(field, column, scope, np.array(sizes, np.int64).reshape(-1, 2))

    def check(self, values: Array) -> None:
        """Raises BadImageError if a sample of this shape and type does not fit the field."""

    def decode(self, data: bytes) -> Any:
        """What `make` takes: an array, unless the type has a form of its own."""
        return decode_array(data, self.scope.exif, all_bands=False)

    def make(self, values: Any, row: int, out: Array) -> None:
        """It leaves `values` as they are, since other views may be made of them."""
        raise NotImplementedError

    def scratch_bytes(self, row: int, out: Array) -> int:
        return LIBRARY_BYTES_PER_PIXEL * max(math.prod(self._shape_at(row)), out.size)

    def render(self, out: Any, renderer: Renderer) -> None:
        self.render_views([(self, out)], renderer)

    def render_views(self, views: Sequence[tuple[Any, Any]], renderer: Renderer) -> None:
        rows = [row for row in range(len(self.sizes)) if row not in self.scope.failures]
        scratch = [max(view.scratch_bytes(row, out[row]) for view, out in views) for row in rows]
        seconds: list[tuple[float, float]] = []
        work = partial(self._render_rows, views, seconds)
        renderer.run(in_decoding_tasks(work, np.array(rows, int), np.array(scratch, np.int64), 2))
        renderer.timing.decode += sum(decode for decode, _ in seconds)
        renderer.timing.augment += sum(augment for _, augment in seconds)

    def _shape_at(self, row: int) -> tuple[int, ...]:
        outline = self._outlines[row]
        return () if outline is None else outline.shape

    def _render_rows(
        self, views: Sequence[tuple[Any, Any]], seconds: list[tuple[float, float]], rows: Array
    ) -> None:
        items: Any = self.column
        for row in rows.tolist():
            began, item = time.perf_counter(), items[row]
            try:
                values = self.decode(item) if isinstance(item, bytes) else item
                decoded = time.perf_counter()
                for view, out in views:
                    view.make(values, row, out[row])
            except BadImageError as error:
                self._fail(row, error)
            else:
                seconds.append((decoded - began, time.perf_counter() - decoded))

    def _outline(self, row: int, item: bytes | Array) -> Array | None:
        if row in self.scope.failures:
            return None
        try:
            values: Any = (
                self.field.type.outline(item, self.scope.exif) if isinstance(item, bytes) else item
            )
            self.check(values)
        except BadImageError as error:
            self._fail(row, error)
            return None
        return hollow(values.shape, values.dtype)

    def _fail(self, row: int, error: BadImageError) -> None:
        self.scope.failures.setdefault(
            row, reason_of(error, f"its {self.field.name} cannot be used: ")
        )


def normalization_in(transforms: Sequence[Transform]) -> Normalization | None:
    return next(
        (transform.normalization for transform in transforms if isinstance(transform, Normalize)),
        None,
    )


def with_channels(sizes: Array, channels: int, normalization: Normalization | None) -> Array:
    """The shape of an array with these channels, for each width and height."""
    shapes = np.full((len(sizes), 3), channels)
    first = 1 if normalization and normalization.planar else 0
    shapes[:, first : first + 2] = sizes[:, ::-1]
    return shapes
