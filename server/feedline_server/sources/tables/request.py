"""What a table's index depends on, beside its file, and how a column is kept in it."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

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
