"""Rasters: any number of channels, in the type and the units that they are stored in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged
from feedline.wire import limits
from feedline.wire.layout import Blank
from feedline_server.codecs.arrays import decode_array
from feedline_server.codecs.libraries import BadImageError
from feedline_server.kernels.cpu.rasters import map_raster, resample
from feedline_server.transforms.base import (
    Affine,
    CropOrPad,
    Erase,
    Flip,
    Normalize,
    PickFrames,
    Recolour,
    Resize,
    SpatialTransform,
    unhandled,
)
from feedline_server.transforms.noise import noise_like
from feedline_server.transforms.plan import fail
from feedline_server.types.base import Encoding, Field, MisfitError, Scope, Stored
from feedline_server.types.spatial import (
    ArrayColumn,
    Picture,
    need_probes,
    normalization_in,
    with_channels,
)


class RasterColumn(ArrayColumn):
    @property
    def dtype(self) -> np.dtype[Any]:
        normalization = normalization_in(self.transforms)
        return normalization.dtype if normalization else self.field.dtype

    @property
    def _channels(self) -> int:
        return self.field.shape[2]

    def shapes_of(self, sizes: Array) -> Array:
        return with_channels(sizes, self._channels, normalization_in(self.transforms))

    def field_after(self) -> Field:
        is_whole = self.field.dtype.kind != "f"
        for transform in self.transforms:
            is_whole &= not isinstance(transform, Normalize)
            if isinstance(transform, CropOrPad | Erase | Affine):
                fill = _fill_of(transform)
                if len(fill) not in (1, self._channels) or (
                    is_whole and (fill.astype(self.field.dtype) != fill).any()
                ):
                    raise SpecError(
                        f"{transform.origin.op} cannot fill {self.field} with {transform.fill}"
                    )
        return super().field_after().with_type(normalization=normalization_in(self.transforms))

    def lay_out(self) -> Ragged | Blank:
        # Unlike an image, it is made at each size in between.
        for transform in self._scaled_transforms()[0]:
            if isinstance(transform, SpatialTransform):
                counts = transform.after.prod(axis=1, dtype=np.float64) * self._channels
                fail(
                    self.scope.failures,
                    counts > limits.RASTER_VALUES,
                    transform.after,
                    f"{transform.origin.op} makes its {self.field.name} {{width}} by {{height}}, "
                    f"over the limit of {limits.RASTER_VALUES} values",
                )
        return super().lay_out()

    def check(self, values: Array) -> None:
        if values.ndim not in (2, 3) or not values.size:
            raise BadImageError(f"its shape is {values.shape}, not (height, width, channels)")
        found = np.atleast_3d(values).shape[2], _delivered(values.dtype)
        # A user's function may give whole numbers as well as floats. A file's type tells its units.
        is_alike = found[1] == self.field.dtype or self.field.encoding != Encoding.FILE
        if found[0] != self._channels or not is_alike:
            raise BadImageError(
                f"it has {found[0]} channels of {found[1]}, and the samples tried at the start "
                f"{self._channels} of {self.field.dtype}"
            )

    def decode(self, data: bytes) -> Array:
        return decode_array(data, self.scope.exif)

    def make(self, values: Array, row: int, out: Array) -> None:
        values = np.atleast_3d(values).astype(self.field.dtype, copy=False)
        for transform in self.own_transforms:
            match transform:
                case Resize():
                    width, height = transform.after[row].tolist()
                    values = resample(values, width, height, int(transform.filters[row]))
                case CropOrPad(edge=int()):
                    for axis, size in enumerate(transform.after[row].tolist()):
                        picks = transform.source_indices(row, axis, np.arange(size))
                        values = values.take(picks, 1 - axis)
                case CropOrPad():
                    fill = _fill_of(transform)
                    values = _cropped_or_padded(
                        values, transform.corners[row], transform.after[row], fill
                    )
                case Flip():
                    values = np.flip(values, tuple(np.flatnonzero(transform.mirrored[row, ::-1])))
                case Erase():
                    (x, y), (width, height) = transform.corners[row], transform.sizes[row]
                    values = values.copy()
                    hole = values[y : y + height, x : x + width]
                    varied = hole[:1, :1] if transform.is_flat else hole
                    hole[...] = (
                        _fill_of(transform)
                        if transform.seeds is None
                        else noise_like(varied, transform.seeds[row])
                    )
                case Affine():
                    if transform.chosen[row]:
                        values = map_raster(values, transform, row, _fill_of(transform))
                case Normalize():
                    # A plane at a time, as NumPy is slow along an axis as short as the channels.
                    planes = np.moveaxis(values, 2, 0).astype(np.float32, order="C")
                    planes -= np.array(transform.normalization.mean, np.float32)[:, None, None]
                    planes /= np.array(transform.normalization.std, np.float32)[:, None, None]
                    values = np.moveaxis(planes, 0, 2)
                case Recolour() | PickFrames():
                    pass  # Those act on other types.
                case _:
                    unhandled(transform)
        normalization = normalization_in(self.own_transforms)
        out[...] = np.moveaxis(values, 2, 0) if normalization and normalization.planar else values


@dataclass(frozen=True)
class Raster(Picture):
    name = "raster"

    def attach(self, field: Field, column: Stored, scope: Scope) -> RasterColumn:
        return RasterColumn(field, column, scope)

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        need_probes(probes)
        if not (fitting := [np.atleast_3d(each) for each in probes if each.ndim in (2, 3)]):
            raise MisfitError("a raster is a file, or an array of (height, width, channels)")
        channels, usual = mode((each.shape[2], _delivered(each.dtype)) for each in fitting)
        if channels > limits.CHANNELS:
            raise MisfitError(f"it has {channels} channels, and the limit is {limits.CHANNELS}")
        dtype = usual if field.encoding == Encoding.FILE else _delivered(dtype)
        return replace(field, dtype=dtype, shape=(*(shape[:2] or (-1, -1)), channels))

    def outline(self, data: bytes, exif: bool) -> Array | None:
        return decode_array(data, exif, header_only=True)


def check_channels(field: Field, probes: Sequence[Array], stated: int | None) -> None:
    """Raises MisfitError if its last axis may not be its channels."""
    shapes, found = [each.shape for each in probes if each.ndim == 3], field.shape[2]
    if stated not in (None, found):
        raise MisfitError(f"channels= states {stated}, and its last axis has {found}")
    if stated is None and shapes and all(map(_looks_channels_first, shapes)):
        raise MisfitError(
            f"a raster has its channels last, so move them there. If {shapes[0]} does have "
            f"{found} channels, declare it with channels={{{field.name!r}: {found}}}"
        )


def _fill_of(transform: CropOrPad | Erase | Affine) -> Array:
    """Beside an image, an op's fill is that image's colour, and a raster gets zeros."""
    if transform.fill is None or transform.origin.has_images:
        return np.zeros(1)
    return np.array(transform.fill[:1] if len(set(transform.fill)) == 1 else transform.fill)


def _looks_channels_first(shape: tuple[int, ...]) -> bool:
    first, *sides = shape
    return (
        first < min(sides) and min(sides) > 16 and (2 * first <= min(sides) or sides[0] == sides[1])
    )


def _delivered(stored: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype({"f": "float32", "b": "uint8"}.get(stored.kind, stored.name))


def _cropped_or_padded(values: Array, corner: Array, size: Array, fill: Array) -> Array:
    low, high = np.maximum(corner, 0), np.maximum(corner + size, 0)
    kept = values[low[1] : high[1], low[0] : high[0]]
    if kept.shape[1::-1] == tuple(size):
        return kept
    padded = np.empty((size[1], size[0], values.shape[2]), values.dtype)
    padded[...] = fill
    x, y = low - corner
    padded[y : y + kept.shape[0], x : x + kept.shape[1]] = kept
    return padded
