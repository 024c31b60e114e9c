"""A table's index: what it depends on, and how a column is kept in it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array, Ragged, indices_in_runs
from feedline_server.storage.arrays import Arrays, ArraySet, run_lengths_in
from feedline_server.storage.blobs import Blobs
from feedline_server.types.base import Field, field_of
from feedline_server.types.text import Text

# The layouts of a column:
DENSE = "dense"  # A row of "values" for each sample.
TEXT, BYTES, LIST = "text", "bytes", "list"  # The values from one of the "offsets" to the next.
NESTED, TEXTS = "nested", "texts"  # As those, with "shapes". Texts are padded with zeros.
# A declared list has its items as a column of their own, and "lists", the first item of each row.
# Why a sample is bad.
NULL, JAGGED = 1, 2
# Added to the name of a column of Hugging Face's media, for that of their paths.
PATH = "\0path"
# What a spreadsheet's column is declared as. An empty path or class is a null.
AS_TEXT, AS_NAME, AS_CLASS = "text", "name", "class"
# What the table's other files show a column of nulls to be.
AS_NUMBER = "number"
# A time such as 1:02.5, and how a refusal ends that does not hold for a table of spans.
CLOCK_TIME = re.compile(r"\d+(:\d+){1,2}([.,]\d+)?")
UNLESS_SPANS = ". If they are times in recordings, call `spans` on the table"
FILE_NAME = re.compile(
    r".+\.(jpe?g|png|webp|bmp|gif|tiff?|npy|wav|flac|mp3|ogg|opus|m4a|mp4|mov|mkv|webm|avi)",
    re.IGNORECASE,
)


class Form(NamedTuple):
    layout: str
    dtype: str
    # Of one sample, with -1 where it varies. For a list, of one of its items.
    shape: list[int]


@dataclass(frozen=True)
class Request:
    # Each chosen column, and its field's name. Empty: all.
    columns: list[tuple[str, str]]
    # The columns that are declared as lists, and those whose values or items are JSON.
    lists: list[str] = field(default_factory=list)
    json: list[str] = field(default_factory=list)
    # Those among them that are Chat's, any of which a file or a row may lack.
    conversations: list[str] = field(default_factory=list)
    fill_null: dict[str, Any] = field(default_factory=dict)
    # From the names of the folders that the file is in.
    constants: dict[str, int | str | None] = field(default_factory=dict)
    # The type that each field has in the whole table, as Arrow's schema in hexadecimal.
    types: str = ""
    # The rest are for spreadsheets. `roles` has each declared column.
    roles: dict[str, str] = field(default_factory=dict)
    delimiter: str = ""
    decimal: str = ""
    header: list[str] = field(default_factory=list)
    skip_rows: int | None = None
    quoting: bool | None = None
    extra_rows: str = ""

    def wants(self, name: str) -> bool:
        """Whether a column, or any of its members, is chosen."""
        return not self.columns or name in self._wanted

    def wants_all_of(self, name: str) -> bool:
        return not self.columns or any(column == name for column, _ in self.columns)

    @cached_property
    def _wanted(self) -> set[str]:
        return {each for column, _ in self.columns for each in enclosing(column)}


def enclosing(name: str) -> list[str]:
    """A dotted name, and those of the structs that it may be in."""
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def null_fault(name: str) -> str:
    remedies = "fill_null= could replace, or columns= leave out"
    return f"its {name} is null, or holds a null, which {remedies}"


class StoredColumn:
    """`has_faults` says of each file whether it has that array."""

    def __init__(self, name: str, form: Sequence[Any], arrays: ArraySet, has_faults: Array) -> None:
        self.name, self.form, self._has_faults = name, Form(*form), has_faults
        layout, dtype, shape = self.form
        self._values = arrays[f"values {name}"]
        self._offsets = None if layout == DENSE else arrays[f"offsets {name}"]
        self._shapes = arrays[f"shapes {name}"] if layout in (NESTED, TEXTS) else None
        self._faults = arrays[f"faults {name}"] if has_faults.any() else None
        self._item_shape = () if self._shapes else tuple(shape)
        self._item_bytes = math.prod(self._item_shape) * np.dtype(dtype).itemsize

    @property
    def field(self) -> Field:
        layout, dtype, shape = self.form
        if layout in (TEXT, BYTES, LIST):
            shape = [-1] * (1 + len(shape))
        return field_of(self.name, dtype, shape, Text() if layout in (TEXT, TEXTS) else None)

    def take(self, files: Array, rows: Array, spans: Array | None = None) -> Array | Ragged | Blobs:
        """`spans` has the first and the count of the values that are wanted of each list."""
        if self.form.layout == DENSE:
            values = self._values.take(files, rows).astype(self.form.dtype, copy=False)
            return values.reshape(len(rows), *self._item_shape)
        starts, lengths = self._runs(files, rows, spans)
        blobs = self._values.runs(files, starts, lengths)
        if self.form.layout in (TEXT, BYTES):
            return blobs
        values = blobs.memory.view(self.form.dtype)
        if self._shapes is not None:
            return Ragged(values, self._shapes_of(files, rows))
        inner = np.tile(np.array(self._item_shape, np.int64), (len(rows), 1))
        return Ragged(values, np.column_stack([lengths, inner]))

    def hold(self, files: Array, rows: Array, spans: Array | None = None) -> object:
        return self._values.hold(files, *self._runs(files, rows, spans))

    def item(self, file: int, row: int) -> Array:
        column = self.take(np.array([file]), np.array([row]))
        return column.view(0) if isinstance(column, Blobs) else np.asarray(column[0])

    def lengths(self, files: Array, rows: Array) -> Array:
        if self._shapes is not None:
            return self._shapes_of(files, rows)[:, 0]
        return self._runs(files, rows)[1]

    def faults(self, files: Array, rows: Array) -> dict[int, str]:
        """By their places among these."""
        if self._faults is None:
            return {}
        places = np.flatnonzero(self._has_faults[files])
        faults = self._faults.take(files[places], rows[places])
        return {
            place: f"the lists in its {self.name} differ in length, so they make no array; leave "
            "it out with columns="
            if fault == JAGGED
            else null_fault(self.name)
            for place, fault in zip(places[faults > 0].tolist(), faults[faults > 0], strict=True)
        }

    def _shapes_of(self, files: Array, rows: Array) -> Array:
        assert self._shapes is not None
        return self._shapes.take(files, rows).reshape(len(rows), len(self.form.shape))

    def _runs(self, files: Array, rows: Array, spans: Array | None = None) -> tuple[Array, Array]:
        if self._offsets is None:
            return rows, np.ones(len(rows), np.int64)
        starts, lengths = run_lengths_in(self._offsets, files, rows)
        if spans is None:
            return starts, lengths
        if (spans.sum(axis=1) > lengths).any():
            raise IndexError("a span reaches past its sample")
        return starts + spans[:, 0], spans[:, 1].copy()


def items_of_rows(firsts: Arrays, files: Array, rows: Array) -> tuple[Array, Array, Array]:
    """The file of each item of these rows' lists, its number in that file, and each row's count."""
    starts, counts = run_lengths_in(firsts, files, rows)
    return files.repeat(counts), indices_in_runs(starts, counts), counts
