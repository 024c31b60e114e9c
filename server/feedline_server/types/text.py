"""Text and JSON, both of which a batch holds as UTF-8."""

from __future__ import annotations

import codecs
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.fields import Array, Ragged
from feedline_server.types.base import (
    Declared,
    Field,
    FieldType,
    MisfitError,
    Plain,
    Stored,
    collated,
    converted_rows,
    holds_bytes,
    is_file,
)


@dataclass(frozen=True)
class Text(FieldType):
    """Until they are typed, a source's lists of strings have this type too."""

    name = "text"
    varies = True
    is_file: bool = False

    @classmethod
    def from_declaration(cls, declared: Declared, stored: Field) -> Text:
        return cls(is_file(stored))

    @property
    def python_form(self) -> str:
        return "utf-8-sig" if self.is_file else "utf-8"

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if not holds_bytes(field):
            raise MisfitError('text is a string, or its UTF-8 bytes; several are a "list[text]"')
        return replace(field, shape=(-1,))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        whole = collated(field, column)
        if not field.is_declared or (isinstance(whole, Ragged) and _is_utf8(whole)):
            return whole
        return converted_rows(field, column, failures, _checked)


@dataclass(frozen=True)
class PaddedTexts(Plain):
    """A list of strings that is not declared as one: a row of bytes for each, padded with zeros."""


@dataclass(frozen=True)
class Json(FieldType):
    """Any JSON value, of any shape from sample to sample."""

    name = "json"
    varies = True
    # Whether Feedline has written it, so that it needs no check.
    is_valid: bool = False

    @property
    def python_form(self) -> str:
        return "json"

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if not holds_bytes(field):
            raise MisfitError("JSON is a column of a table, a file, or a value from your code")
        return replace(field, shape=(-1,))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if self.is_valid:
            return collated(field, column)
        return converted_rows(field, column, failures, _checked_json, converts_empty=True)


def _checked_json(values: Array) -> Array:
    data = _checked(values).tobytes().removeprefix(codecs.BOM_UTF8)
    try:
        json.loads(data.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f'is not JSON: {error}. If it is text, declare it as "text"') from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    return np.frombuffer(data, np.uint8)


def _is_utf8(column: Ragged) -> bool:
    """All the samples at once: they are if their whole is, and none begins inside a character."""
    starts = column.offsets[:-1][column.shapes[:, 0] > 0]
    try:
        str(column.values.data, "utf-8")
    except UnicodeDecodeError:
        return False
    return not (column.values[starts] >> 6 == 2).any()


def _checked(values: Array) -> Array:
    try:
        values.tobytes().decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    return values
