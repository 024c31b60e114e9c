"""Masks: one number for each pixel, which is copied and never blended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.libraries import BadImageError
from feedline_server.kernels.cpu.nearest import move_nearest
from feedline_server.kinds.base import MisfitError
from feedline_server.kinds.spatial import ArrayFollower, SpatialKind, need_probes
from feedline_server.schema import FILE, Field


class MaskFollower(ArrayFollower):
    def shapes_of(self, sizes: Array) -> Array:
        return sizes[:, ::-1]

    def check(self, values: Array) -> None:
        if values.ndim not in (2, 3) or not values.size:
            raise BadImageError(f"its shape is {values.shape}, not (height, width)")
        if self.field.encoding == FILE and values.dtype.kind == "f" and self.dtype.kind != "f":
            raise BadImageError("it holds floats, not class indices")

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
                remedy = "store all in one type" if self.field.is_declared else 'pass dtype="int32"'
                raise BadImageError(f"it has classes from {low} to {high}; {remedy}")
        move_nearest(values, self.own_moves, row, (self.field.fill or 0) * is_whole, out)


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
