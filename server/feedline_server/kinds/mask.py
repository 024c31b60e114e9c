"""Masks: one number for each pixel, which is copied and never blended."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.libraries import BadImageError, WrongKindError
from feedline_server.kernels.cpu.nearest import move_nearest
from feedline_server.kinds.base import MisfitError
from feedline_server.kinds.spatial import ArrayFollower, SpatialKind, need_probes
from feedline_server.plan.geometry import Affine, Reframe
from feedline_server.schema import FILE, Field, probe_ids

# How many masks must hold only 0 and 255, and how many are tried if they hold only 0.
_ENOUGH, _MOST = 64, 256


class MaskFollower(ArrayFollower):
    may_be_padded = True

    @property
    def is_in_doubt(self) -> bool:
        may_pad = any(
            isinstance(move, Affine) or (isinstance(move, Reframe) and move.fill is not None)
            for move in self.moves
        )
        return may_pad and fills_with_255(self.field)

    def verify(self) -> None:
        self.lay_out()
        for row in set(range(len(self.sizes))) - self.scope.failures.keys():
            self._refuse_padding(row)

    def values(self) -> set[int]:
        """Those in its first sample, as that is stored. A bad sample has none."""
        items: Any = self.column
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
        if self.field.encoding == FILE and values.dtype.kind == "f" and self.dtype.kind != "f":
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
        if not self.may_be_padded:
            self._refuse_padding(row)
        move_nearest(values, self.own_moves, row, (self.field.fill or 0) * is_whole, out)

    def _refuse_padding(self, row: int) -> None:
        is_added, name = np.empty(self.out_sizes[row, ::-1], bool), self.field.name
        move_nearest(np.zeros(self.sizes[row, ::-1], bool), self.own_moves, row, 1, is_added)
        if is_added.any():
            self.scope.refuse(
                row,
                "padded mask",
                f"the ops pad its {name!r} with 255, the usual class to ignore. But the masks that "
                "were tried hold only 0 and 255, so the padding would be foreground. Say what to "
                "pad with: pass ignore=0 to ImageMasks, or ignore={'mask': 0} to `declare` or Map, "
                "with the mask's own name. If 255 does mean ignore, pass that",
            )


def fills_with_255(field: Field) -> bool:
    """Whether it does so by default, and not by the user's choice."""
    return field.has_default_fill and field.fill == 255


def are_binary(masks_at: Callable[[Array], Iterable[MaskFollower]], size: int) -> bool:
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


class Mask(SpatialKind):
    name = "mask"
    follower = MaskFollower

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        if field.encoding == FILE:
            need_probes(probes)
        elif len(shape) != 2 and any(each.shape[2:] != (1,) for each in probes):
            raise MisfitError("a mask is a file, or an array of (height, width)")
        fill = field.fill if dtype.kind in "iu" else None
        return replace(field, fill=fill, dtype=np.dtype(dtype.name), shape=shape[:2] or (-1, -1))

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        """255 is the usual class for pixels to ignore. Floats and bools have no spare value."""
        return -1 if dtype == np.int8 else 255 if dtype.kind in "iu" else 0
