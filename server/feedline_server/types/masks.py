"""Masks, whose pixels are copied and never blended: one of classes, or one for each object."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline.wire.layout import Blank
from feedline_server.codecs import outlines
from feedline_server.codecs.arrays import hollow
from feedline_server.codecs.libraries import BadImageError, WrongKindError
from feedline_server.kernels.cpu.masks import draw_outlines, transform_nearest
from feedline_server.transforms.base import Affine, CropOrPad, Transform
from feedline_server.types.base import (
    BoxAligned,
    Declared,
    Encoding,
    Field,
    MisfitError,
    Scope,
    Stored,
    TryIds,
    geometric_among,
    probe_ids,
)
from feedline_server.types.boxes import kept_with_boxes
from feedline_server.types.spatial import ArrayColumn, PixelType, need_probes

# How many masks must hold only 0 and 255, and how many are tried if they hold only 0.
_ENOUGH, _MOST = 64, 256


class MaskColumn(ArrayColumn):
    def verified(self, field: Field, try_ids: TryIds, size: int) -> Field:
        is_padded = _may_pad(self.transforms)
        fills_with_255 = field.type_as(Mask).has_default_fill and field.fill == 255
        # The Loader may pad a ragged one too.
        if not (fills_with_255 and (is_padded or field.is_ragged) and _are_binary(try_ids, size)):
            return field
        for column in try_ids(probe_ids(size)) if is_padded else ():
            column.lay_out()
            for row in set(range(len(column.sizes))) - column.scope.failures.keys():
                column._refuse_padding(row)
        return field.with_type(fill_is_foreground=True)

    def values(self) -> set[int]:
        """Those in its first sample, as that is stored. A bad sample has none."""
        items: Any = self.column
        if not len(items):
            return set()
        try:
            values = self.decode(items[0]) if isinstance(items[0], bytes) else items[0]
        except BadImageError:
            return set()
        return set(np.unique(np.atleast_3d(values)[..., 0]).tolist())

    def shapes_of(self, sizes: Array) -> Array:
        return sizes[:, ::-1]

    def check(self, values: Array) -> None:
        if values.ndim not in (2, 3) or not values.size:
            raise BadImageError(f"its shape is {values.shape}, not (height, width)")
        if (
            self.field.encoding == Encoding.FILE
            and values.dtype.kind == "f"
            and self.dtype.kind != "f"
        ):
            raise WrongKindError('it holds floats, not class indices; `declare` it as a "raster"')

    def decode(self, data: bytes) -> Any:
        if data.startswith(b"\xff\xd8"):
            raise BadImageError("it is a JPEG, which blurs class indices; export it as PNG")
        return super().decode(data)

    def make(self, values: Array, row: int, out: Array) -> None:
        if values.ndim == 3:
            # Some tools save the index in all three channels, or add an alpha channel.
            if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
                raise BadImageError("it has colours; export it with a palette, or as grey")
            if values.shape[2] in (2, 4) and _is_in_alpha(values[..., 0], values[..., -1] == 0):
                raise BadImageError(
                    "it is painted on a clear layer, and only its alpha channel tells its classes "
                    "apart; export it with a palette, or as grey"
                )
            values = values[..., 0]
        is_whole = out.dtype.kind in "iu"
        if is_whole and not np.can_cast(values.dtype, out.dtype):
            limits, low, high = np.iinfo(out.dtype), values.min(), values.max()
            if low < limits.min or high > limits.max:
                found = f"it has classes from {low} to {high}"
                if self.field.is_declared:
                    raise BadImageError(f"{found}; store all in one type")
                raise WrongKindError(f'{found}; pass dtype="int32"')
        transforms = geometric_among(self.own_transforms)
        if self.field.type_as(Mask).fill_is_foreground and _may_pad(self.own_transforms):
            self._refuse_padding(row)
        transform_nearest(values, transforms, row, (self.field.fill or 0) * is_whole, out)

    def _refuse_padding(self, row: int) -> None:
        is_added, name = np.empty(self.out_sizes[row, ::-1], bool), self.field.name
        transform_nearest(
            np.zeros(self.sizes[row, ::-1], bool),
            geometric_among(self.own_transforms),
            row,
            1,
            is_added,
        )
        if is_added.any():
            self.scope.refuse(
                row,
                "padded mask",
                f"the ops pad its {name!r} with 255, the usual class to ignore. But the masks that "
                "were tried hold only 0 and 255, so the padding would be foreground. Say what to "
                "pad with: pass ignore=0 to ImageMasks, or ignore={'mask': 0} to `declare` or Map, "
                "with the mask's own name. If 255 does mean ignore, pass that",
            )


def _may_pad(transforms: Sequence[Transform]) -> bool:
    return any(
        isinstance(each, Affine) or (isinstance(each, CropOrPad) and each.fill is not None)
        for each in transforms
    )


def _are_binary(masks_at: TryIds, size: int) -> bool:
    """Whether a data set's masks hold only 0 and 255. One with any other value ends the search."""
    found: set[int] = set()
    first = probe_ids(size, _ENOUGH)
    for ids in (first, np.setdiff1d(probe_ids(size, _MOST), first)):
        for mask in masks_at(ids):
            found |= mask.values()
            if found - {0, 255}:
                return False
        if 255 in found:
            return True
    # The masks that were not tried must hold something, and that may be 255.
    return bool(found) and size > _MOST


def _is_in_alpha(values: Array, is_clear: Array) -> bool:
    """Whether some clear pixel has the value of a painted one."""
    return bool(is_clear.any() and np.isin(np.unique(values[is_clear]), values[~is_clear]).any())


@dataclass(frozen=True)
class Mask(PixelType):
    name = "mask"
    # Whether its fill is only the usual one, which nobody has stated.
    has_default_fill: bool = False
    # Whether it holds only 0 and 255, so that the default fill would add foreground.
    fill_is_foreground: bool = False

    @classmethod
    def from_declaration(cls, declared: Declared, stored: Field) -> Mask:
        return cls(isinstance(stored.type, Mask) and stored.type.has_default_fill)

    def declaration(self, field: Field) -> Declared:
        return Declared(self.kind, ignore=None if self.has_default_fill else field.fill)

    def attach(self, field: Field, column: Stored, scope: Scope) -> MaskColumn:
        return MaskColumn(field, column, scope)

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        if field.encoding == Encoding.FILE:
            need_probes(probes)
        elif len(shape) != 2 and any(each.shape[2:] != (1,) for each in probes):
            raise MisfitError("a mask is a file, or an array of (height, width)")
        fill = field.fill if dtype.kind in "iu" else None
        return replace(field, fill=fill, dtype=np.dtype(dtype.name), shape=shape[:2] or (-1, -1))

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        """255 is the usual class for pixels to ignore. Floats and bools have no spare value."""
        return -1 if dtype == np.int8 else 255 if dtype.kind in "iu" else 0


# For a pixel: where it came from, and the steps of working that out.
_BYTES_TO_TURN = 48


class InstanceMasksColumn(ArrayColumn):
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
        is_turned = not all(each.is_separable(row) for each in geometric_among(self.own_transforms))
        return math.prod(out.shape[1:]) * (_BYTES_TO_TURN if is_turned else 1)

    def make(self, values: Any, row: int, out: Array) -> None:
        chosen = self._kept[self._kept_offsets[row] : self._kept_offsets[row + 1]]
        chosen, transforms = chosen - self._read_offsets[row], geometric_among(self.own_transforms)
        if isinstance(values, outlines.Outlines):
            _check_runs(values, self.sizes[row])
            if out.size:
                draw_outlines(values, chosen, self.sizes[row], transforms, row, out)
        elif len(values) and not values.size:
            raise _misshapen(values)
        elif out.size:
            values = values[chosen]
            if (
                not np.can_cast(values.dtype, np.uint8)
                and (values.astype(np.uint8) != values).any()
            ):
                raise BadImageError("it holds other values than whole numbers from 0 to 255")
            transform_nearest(values, transforms, row, 0, out)

    def _blank(self, fixed: tuple[int, int] | None) -> Ragged | Blank:
        read = np.array([(*self._shape_at(row), 0)[0] for row in range(len(self.sizes))], np.int64)
        self._kept, counts = kept_with_boxes(self, read)
        self._read_offsets, self._kept_offsets = offsets_of(read), offsets_of(counts)
        shapes = np.column_stack([counts, self.out_sizes[:, ::-1]])
        # Or all the later masks would be moved to close the gap.
        shapes[list(self.scope.failures)] = 0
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


@dataclass(frozen=True)
class InstanceMasks(PixelType, BoxAligned):
    name = "instance-masks"
    varies = True
    finds_boxes = "if it fits"
    height_axis = 1

    def attach(self, field: Field, column: Stored, scope: Scope) -> InstanceMasksColumn:
        return InstanceMasksColumn(field, column, scope)

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        if field.encoding != Encoding.FILE and any(each.size and each.ndim != 3 for each in probes):
            raise MisfitError("instance masks are an array of (objects, height, width)")
        return replace(field, dtype=np.dtype(np.uint8), shape=(-1, -1, -1))

    def outline(self, data: bytes, exif: bool) -> Array | None:
        """Outlines have no size of their own, and take their image's."""
        if data.startswith(outlines.MAGIC):
            return hollow((outlines.unpacked(data).objects, 0, 0), np.uint8)
        return super().outline(data, exif)
