"""Boxes, tokens and lists that are stored as a .npy file or a JSON array for each sample."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.arrays import decode_array
from feedline_server.codecs.libraries import NPY_MAGIC, BadImageError
from feedline_server.types.base import Encoding, Field, Stored, holds_bytes, rows_of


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
            if (
                field.type.name in ("per-box", "tokens")
                and values.size
                and values.ndim != empty.ndim
            ):
                raise ValueError(f"its shape is {values.shape}")
        except ValueError as error:
            failures.setdefault(row, f"its {field.name} cannot be used: {error}")
            values = empty
        rows.append(values if values.size else empty)
    return rows


def adapted(field: Field, column: Stored, failures: dict[int, str]) -> Stored:
    """The column as its type converts it."""
    if field.encoding == Encoding.NUMBERS:
        column = decoded_rows(field, column, failures)
    return field.type.adapt(field, column, failures)


class BadItemError(ValueError):
    def __init__(self, number: int, reason: str) -> None:
        super().__init__(reason)
        self.number = number


def items_in(sample: Any, kind: str) -> Sequence[Array]:
    """The items of one sample's list. It raises ValueError if its bytes are no JSON array."""
    if not isinstance(sample, np.ndarray | np.generic):
        return cast(Sequence[Array], sample)
    if not holds_bytes(cast(Array, sample)):
        return list(np.atleast_1d(sample))
    try:
        values = json.loads(sample.tobytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(values, list):
        raise ValueError("it is not a JSON array")
    texts = [json.dumps(each, ensure_ascii=False) for each in values] if kind == "json" else values
    return [_item_of(number, each) for number, each in enumerate(texts)]


def _item_of(number: int, value: Any) -> Array:
    with contextlib.suppress(ValueError):  # Its rows may differ in length.
        is_text = isinstance(value, str)
        item = np.frombuffer(value.encode(), np.uint8) if is_text else np.array(value)
        if item.dtype.kind in "biuf":
            return item
    raise BadItemError(number, 'it is not text or numbers; declare the field as "list[json]"')
