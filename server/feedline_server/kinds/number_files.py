"""Boxes, tokens and the like that are stored as a .npy file or a JSON list for each sample."""

from __future__ import annotations

import json

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.arrays import decode_array
from feedline_server.codecs.libraries import NPY_MAGIC, BadImageError
from feedline_server.kinds.base import rows_of
from feedline_server.schema import Field, Stored


def numbers_in(data: bytes) -> Array:
    """Raises ValueError if the bytes are neither."""
    try:
        values = decode_array(data) if data.startswith(NPY_MAGIC) else np.array(json.loads(data))
    except (BadImageError, RecursionError) as error:
        raise ValueError(error) from None
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise ValueError("it is not a list of numbers")
    # A list of uint8 would be taken for a file again.
    return values.astype(np.int64) if values.dtype == np.uint8 else values


def decoded_rows(field: Field, column: Stored, failures: dict[int, str]) -> list[Array]:
    rows, empty = [], np.empty(np.maximum(field.shape, 0), field.dtype)
    for row, data in enumerate(rows_of(column)):
        try:
            values = numbers_in(data.tobytes())
            if field.dtype.kind != "f" and (values.astype(field.dtype) != values).any():
                raise ValueError(f"its values do not fit {field.dtype}, as the first samples' do")
            if field.kind in ("per-box", "tokens") and values.size and values.ndim != empty.ndim:
                raise ValueError(f"its shape is {values.shape}")
        except ValueError as error:
            failures.setdefault(row, f"its {field.name} cannot be used: {error}")
            values = empty
        rows.append(values if values.size else empty)
    return rows
