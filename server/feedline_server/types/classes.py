"""Classes: names that are delivered as their numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from feedline.errors import printable
from feedline.fields import Array, Ragged
from feedline_server.types.base import (
    BoxAligned,
    Declared,
    Encoding,
    Field,
    Scope,
    SpatialColumn,
    Stored,
    holds_bytes,
    ragged_of,
    rows_of,
)
from feedline_server.types.boxes import PerBox, PerBoxColumn

_UNKNOWN = -1


@dataclass(frozen=True)
class Class(BoxAligned):
    """Text is numbered by `names`. Numbers are taken to be classes' numbers."""

    name = "class"
    names: tuple[str, ...] = ()
    # None leaves stored numbers as they are. Otherwise each stands for its name here, or past the
    # end for its own digits, and is delivered as that name's place in `names`.
    stored_names: tuple[str, ...] | None = None
    # Whether it is a list as long as some boxes, which nobody has said that it follows.
    may_follow: bool = False

    @classmethod
    def from_declaration(cls, declared: Declared, stored: Field) -> Class:
        return cls(declared.classes)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name.strip(): number for number, name in enumerate(self.names)}

    def declaration(self, field: Field) -> Declared:
        return super().declaration(field)._replace(classes=self.names)

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        # Names that are known to be text come with their encoding.
        is_text = field.encoding == Encoding.NAMES
        is_name = holds_bytes(field) and field.follows is None
        has_names = is_text and len(field.shape) == 2
        if has_names or (is_name and (is_text or all(map(_is_printable, probes)))):
            field = replace(field, shape=field.shape[1:], encoding=Encoding.NAMES)
        else:
            field = replace(field, encoding=Encoding.NONE)
        if field.follows is not None:
            field = PerBox().typed(field, probes)
        return replace(field, dtype=np.dtype(np.int64))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.encoding == Encoding.NAMES:
            rows = names_in(column)
            numbers = _numbers_of(field, [name for names in rows for name in names])
            column = Ragged(numbers, np.array([*map(len, rows)], np.int64)[:, None])
            for row, place in _faulty_rows(column, numbers == _UNKNOWN):
                shown = printable(rows[row][place][:60])
                failures.setdefault(row, f"its {field.name} {shown!r} is not among the classes")
            return column if field.is_ragged else numbers
        if isinstance(column, np.ndarray):
            shapes = np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
            column = Ragged(column.ravel(), shapes)
        elif not isinstance(column, Ragged):
            arrays = rows_of(column)
            dtype = np.result_type(np.int8, *{each.dtype for each in arrays if each.size})
            column = ragged_of(arrays, dtype, len(field.shape))
        numbers = _checked(field, column, failures)
        if field.is_ragged:
            return Ragged(numbers, column.shapes)
        return numbers.reshape(len(column), *field.shape)

    def attach(self, field: Field, column: Stored, scope: Scope) -> SpatialColumn | Stored:
        return column if self.follows is None else PerBoxColumn(field, column, scope)

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        return -1


def names_in(column: Stored) -> list[list[str]]:
    """Each sample's names. One that was saved as a file may have a byte-order mark or line end."""
    return [
        [
            name.tobytes().decode("utf-8-sig", "backslashreplace").rstrip("\0").strip()
            for name in np.atleast_2d(row)
        ]
        for row in rows_of(column)
    ]


def _is_printable(values: Array) -> bool:
    return not (values < ord("\t")).any()


def _numbers_of(field: Field, names: Sequence[str]) -> Array:
    numbers = field.type_as(Class).numbers
    return np.array([numbers.get(name.strip(), _UNKNOWN) for name in names], np.int64)


def _checked(field: Field, column: Ragged, failures: dict[int, str]) -> Array:
    """The stored numbers, as those of the field's classes."""
    with np.errstate(invalid="ignore"):
        numbers: Array = column.values.astype(np.int64)
    for row, _ in _faulty_rows(column, numbers != column.values):
        failures.setdefault(row, f"its {field.name} is {column[row]}, not a whole number")
    if (stored := field.type_as(Class).stored_names) is None:
        return numbers
    distinct, places = np.unique(numbers, return_inverse=True)
    names = [_name_of(stored, number) for number in distinct.tolist()]
    renumbered: Array = _numbers_of(field, names)[places]
    for row, place in _faulty_rows(column, renumbered == _UNKNOWN):
        shown = printable(names[places[column.offsets[row] + place]][:60])
        failures.setdefault(row, f"its {field.name} {shown!r} is not among the classes")
    return renumbered


def _faulty_rows(column: Ragged, is_faulty: Array) -> list[tuple[int, int]]:
    """The row of each faulty value, and its place in that row."""
    if not len(faulty := np.flatnonzero(is_faulty)):
        return []
    rows = np.searchsorted(column.offsets, faulty, "right") - 1
    return list(zip(rows.tolist(), (faulty - column.offsets[rows]).tolist(), strict=True))


def _name_of(names: Sequence[str], number: int) -> str:
    return names[number] if 0 <= number < len(names) else str(number)


def classes_of(field: Field) -> tuple[str, ...]:
    return field.item.type.names if isinstance(field.item.type, Class) else ()
