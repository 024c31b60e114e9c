"""Masks, which every backend leaves to the CPU: only it decodes their formats."""

from __future__ import annotations

import numpy as np
from PIL import ImageOps

from feedline.fields import Array
from feedline_server.codecs.headers import header_by_pillow
from feedline_server.codecs.libraries import BadImageError, open_with_pillow
from feedline_server.kernels.geometry import GeometryPlan
from feedline_server.kernels.nearest import OUTSIDE, picks


def render_mask(
    data: bytes | Array, geometry: GeometryPlan, row: int, ignore: int, out: Array
) -> None:
    size = tuple(geometry.original_sizes[row].tolist())
    indices = _decode(data, size) if isinstance(data, bytes) else data
    if indices.shape[::-1] != size:
        raise BadImageError(f"its mask has the shape {indices.shape}, and its image {size[::-1]}")
    if out.dtype.kind in "iu" and not np.can_cast(indices.dtype, out.dtype):
        limits, low, high = np.iinfo(out.dtype), indices.min(), indices.max()
        if low < limits.min or high > limits.max:
            raise BadImageError(f'its mask has classes from {low} to {high}; pass dtype="int32"')
    across, down = (picks(geometry.steps, row, axis, size[axis]) for axis in range(2))
    out[...] = indices.take(down, axis=0).take(across, axis=1)
    ignore = ignore if out.dtype.kind in "iu" else 0  # Other masks have no spare value.
    out[down == OUTSIDE] = ignore
    out[:, across == OUTSIDE] = ignore


def _decode(data: bytes, size: tuple[int, ...]) -> Array:
    try:
        width, height, orientation = header_by_pillow(data)
        if (found := (height, width) if orientation > 4 else (width, height)) != size:
            raise ValueError(
                f"it is {found[0]} by {found[1]}, and the image {size[0]} by {size[1]}"
            )
        with open_with_pillow(data) as mask:
            if mask.format == "JPEG":
                raise ValueError("it is a JPEG, which blurs class indices; export it as PNG")
            indices = np.asarray(ImageOps.exif_transpose(mask))
            if indices.shape[1::-1] != size:
                raise ValueError("its orientation is unclear")
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadImageError(f"its mask cannot be used: {error}") from None
    if indices.ndim == 3:
        # Some tools save the index in all three channels, or add an alpha channel.
        if indices.shape[2] > 2 and (indices[..., 1:3] != indices[..., :1]).any():
            raise BadImageError("its mask has colours; export it with a palette, or as grey")
        indices = indices[..., 0]
    if indices.dtype.kind == "f":
        raise BadImageError("its mask holds floats, not class indices")
    # Pillow keeps a set bit as 255, even as a bool.
    return (indices.view(np.uint8) != 0).view(np.uint8) if indices.dtype == bool else indices
