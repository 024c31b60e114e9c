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

from feedline.fields import Array, Ragged, indices_in_runs, offsets_of
from feedline.wire.layout import check_size
from feedline_server.jit.native import copy_items, copy_runs
from feedline_server.sources.formats.indexed import RowsByFile
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.index import Index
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


class StoredColumn:
    def __init__(self, name: str, indexes: Sequence[Index]) -> None:
        self.name, self.form = name, Form(*indexes[0]["forms"][name])
        self._values = [np.ascontiguousarray(index[f"values {name}"]) for index in indexes]
        self._addresses = np.array([each.ctypes.data for each in self._values])
        self._counts = np.array([index["count"] for index in indexes])
        self.indexes, self.firsts = indexes, offsets_of(self._counts)
        self._item_shape = self._values[0].shape[1:]
        self._item_bytes = math.prod(self._item_shape) * self._values[0].itemsize
        self._offsets, self._shapes = (
            RowsByFile([index[key] for index in indexes]) if key in indexes[0] else None
            for key in (f"offsets {name}", f"shapes {name}")
        )
        keyed = ((n, index.get(f"faults {name}")) for n, index in enumerate(indexes))
        self._faults = {file: faults for file, faults in keyed if faults is not None}

    @property
    def field(self) -> Field:
        layout, dtype, shape = self.form
        if layout in (TEXT, BYTES, LIST):
            shape = [-1] * (1 + len(shape))
        return field_of(self.name, dtype, shape, Text() if layout in (TEXT, TEXTS) else None)

    def take(self, files: Array, rows: Array) -> Array | Ragged | Blobs:
        if self.form.layout == DENSE:
            check_size(len(rows) * self._item_bytes)
            data = np.empty(len(rows) * self._item_bytes, np.uint8)
            copy_items(self._addresses, self._counts, files, rows, data, self._item_bytes)
            return data.view(self.form.dtype).reshape(len(rows), *self._item_shape)
        starts, lengths = self._spans(files, rows)
        addresses, sizes = self._addresses[files] + starts * self._item_bytes, self.sizes(lengths)
        check_size(int(sizes.sum()))
        if self.form.layout in (TEXT, BYTES):
            return Blobs.copied_from(addresses, sizes)
        copy_runs(addresses, sizes, data := np.empty(sizes.sum(), np.uint8))
        values = data.view(self.form.dtype)
        if self._shapes is not None:
            return Ragged(values, self._shapes.take(files, rows))
        inner = np.tile(np.array(self._item_shape, np.int64), (len(rows), 1))
        return Ragged(values, np.column_stack([lengths, inner]))

    def item(self, file: int, row: int) -> Array:
        """A view of one row."""
        files, rows = np.array([file]), np.array([row])
        (start,), (length,) = self._spans(files, rows)
        values = self._values[file][start : start + length]
        if self._shapes is not None:
            return values.reshape(self._shapes.take(files, rows)[0])
        return values.reshape(self._item_shape) if self.form.layout == DENSE else values

    def lengths(self, files: Array, rows: Array) -> Array:
        if self._shapes is not None:
            return self._shapes.take(files, rows)[:, 0]
        return self._spans(files, rows)[1]

    def sizes(self, lengths: Array) -> Array:
        return lengths * self._item_bytes

    def faults(self, files: Array, rows: Array) -> dict[int, str]:
        """By their places among these."""
        found = {}
        for file in self._faults.keys() & np.unique(files).tolist() if self._faults else ():
            places = np.flatnonzero(files == file)
            faults = self._faults[file][rows[places]]
            for place, fault in zip(places[faults > 0].tolist(), faults[faults > 0], strict=True):
                found[place] = (
                    f"the lists in its {self.name} differ in length, so they make no array; leave "
                    "it out with columns="
                    if fault == JAGGED
                    else f"its {self.name} is null, or holds a null, which fill_null= could replace"
                )
        return found

    def _spans(self, files: Array, rows: Array) -> tuple[Array, Array]:
        if self._offsets is not None:
            starts = self._offsets.take(files, rows)
            return starts, self._offsets.take(files, rows + 1) - starts
        if ((rows < 0) | (rows >= self._counts[files])).any():
            raise IndexError("an index has fewer rows than its file has samples")
        return rows, np.ones(len(rows), np.int64)


class StoredList:
    """Where each row's items are in the column of a declared list."""

    def __init__(self, name: str, indexes: Sequence[Index]) -> None:
        self._firsts = RowsByFile([index[f"lists {name}"] for index in indexes])
        # As those of a table whose rows are the items.
        self.indexes = [index | {"count": int(index[f"lists {name}"][-1])} for index in indexes]

    def items(self, files: Array, rows: Array) -> tuple[Array, Array, Array]:
        """The file of each item of these rows, its number in that file, and each row's count."""
        firsts = self._firsts.take(files, rows)
        counts = self._firsts.take(files, rows + 1) - firsts
        return files.repeat(counts), indices_in_runs(firsts, counts), counts
