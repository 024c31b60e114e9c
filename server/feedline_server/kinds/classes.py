"""Classes: names that are delivered as their numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import printable
from feedline.fields import Array
from feedline_server.kinds.base import KINDS, Kind, holds_bytes, ragged_of, rows_of
from feedline_server.schema import NAMES, Field, Stored


class Class(Kind):
    """Text is numbered by the field's `classes`. Numbers are taken to be classes' numbers."""

    name = "class"

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if field.follows is not None:
            field = KINDS["per-box"].typed(field, probes)
        elif holds_bytes(field) and not any((each < ord("\t")).any() for each in probes):
            return replace(field, dtype=np.dtype(np.int64), shape=(), encoding=NAMES)
        return replace(field, dtype=np.dtype(np.int64))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        def number_of(row: int, name: str) -> int:
            if (number := field.class_numbers.get(name.strip())) is None:
                shown = printable(name[:60])
                failures.setdefault(row, f"its {field.name} {shown!r} is not among the classes")
            return number or 0

        if field.encoding == NAMES:
            return np.array([number_of(*each) for each in enumerate(names_in(column))], np.int64)
        rows = []
        for row, values in enumerate(rows_of(column)):
            with np.errstate(invalid="ignore"):
                numbers = values.astype(np.int64)
            if (numbers != values).any():
                failures.setdefault(row, f"its {field.name} is {values}, not a whole number")
            elif field.stored_classes is not None:
                names = (
                    _name_of(field.stored_classes, number) for number in numbers.ravel().tolist()
                )
                numbers.flat[:] = [number_of(row, name) for name in names]
            rows.append(numbers)
        if field.is_ragged:
            return ragged_of(rows, np.int64, len(field.shape))
        return np.array(rows, np.int64).reshape(len(rows), *field.shape)

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        return -1


def names_in(column: Stored) -> list[str]:
    """A name that was saved as a file may have a byte-order mark or a line end."""
    return [
        row.tobytes().decode("utf-8-sig", "backslashreplace").strip() for row in rows_of(column)
    ]


def _name_of(names: Sequence[str], number: int) -> str:
    return names[number] if 0 <= number < len(names) else str(number)
