"""What a pipeline knows of its samples before it reads any: their typed fields."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from feedline.fields import Array, Column, Ragged

# A column as a source holds it: as it is delivered, or as one file or one array for each row.
Stored: TypeAlias = Column | Sequence[bytes] | Sequence[Array]
# One sample that was tried at the start. Its arrays have their shapes and types, but no values.
Probe: TypeAlias = dict[str, Array]

# The encodings of a column that its kind has yet to work on:
FILE = "file"  # The bytes of a PNG, a JPEG or the like.
NAMES = "names"  # Classes as text.
NUMBERS = "numbers"  # The bytes of a .npy file, or of a JSON list.
SPARSE = "sparse"  # Rows of a Csr.
SHARES = "shares"  # Boxes in shares of the image's sides.
ANNOTATED = "annotated"  # Boxes or sizes as an annotation file states them.
MIXED = "mixed"  # Boxes from several sources, in a MixedBoxes.
# What a field looks like if it would be an image or a raster, but for the order of its axes.
CHANNELS_FIRST = "channels first"
# The kinds that are RGB pictures, which colour ops apply to.
RGB_KINDS = ("image", "video")
# The multiple of a field whose size has nothing to do with the first field's.
UNRELATED = (0, 0)


class MixedBoxes(Ragged):
    """`encodings` has each sample's: SHARES, ANNOTATED or none."""

    def __init__(self, boxes: Ragged, encodings: Array) -> None:
        super().__init__(boxes.values, boxes.shapes)
        self.encodings = encodings


class Normalization(NamedTuple):
    # None keeps the levels, and only lays them out.
    mean: tuple[float, ...] | None
    std: tuple[float, ...]
    dtype: np.dtype[Any]
    # Whether the channels come first.
    planar: bool


@dataclass(frozen=True)
class Field:
    name: str
    dtype: np.dtype[Any]
    # The shape of one sample, with -1 where it varies.
    shape: tuple[int, ...] = ()
    # A source may leave it empty. Then a declaration or the field's name decides.
    kind: str = ""
    encoding: str = ""
    # What it is padded with. None leaves that to its kind.
    fill: float | None = None
    # Whether the fill is only the usual one, which nobody has stated.
    has_default_fill: bool = False
    # Whether it is a mask of only 0 and 255, which the default fill would add foreground to.
    fill_is_foreground: bool = False
    # The boxes field that it has one entry for each box of. Empty while that is being chosen.
    follows: str | None = None
    # Its width and height, as multiples of the first spatial field's. None if they vary.
    multiple: tuple[int, int] | None = (1, 1)
    classes: tuple[str, ...] = ()
    # None leaves stored numbers as they are. Otherwise each stands for its name here, or past the
    # end for its own digits, and is delivered as that name's place in `classes`.
    stored_classes: tuple[str, ...] | None = None
    # None if they differ from object to object, so that no flip can be right.
    flip_pairs: tuple[tuple[int, int], ...] | None = ()
    normalization: Normalization | None = None
    is_declared: bool = False
    # Whether its source knows that its bytes are text.
    is_text: bool = False
    # Whether its bytes are a whole file, which as text may begin with a byte-order mark.
    is_file: bool = False
    # The kind that a plain field seems to be of, or FILE. No op may leave it behind.
    looks_like: str = ""
    # Whether its name or its past says so too, and not only its shape.
    must_follow: bool = False
    # What its numbers count in, where its source says: a time's unit, a first index, or joints.
    unit: str = ""
    # The view that it belongs to, if Views has made it.
    view: str = ""
    # For audio: the field that has each sample's rate, and its rate and duration if ops fix them.
    rate_field: str = ""
    rate: int = 0
    seconds: float = 0.0

    @property
    def is_ragged(self) -> bool:
        return -1 in self.shape

    @cached_property
    def class_numbers(self) -> dict[str, int]:
        return {name.strip(): number for number, name in enumerate(self.classes)}

    def __str__(self) -> str:
        form = "text" if self.is_text else f"{self.dtype} of shape {self.shape}"
        form = "files" if self.encoding == FILE else form
        return f"{self.name!r} ({self.kind + ', ' if self.kind else ''}{form})"


# A sample's fields by name, in the order in which they are delivered.
Schema: TypeAlias = dict[str, Field]


def schema_of(fields: Iterable[Field]) -> Schema:
    return {field.name: field for field in fields}


def field_of(name: str, dtype: DTypeLike, shape: Sequence[int] = (), **more: Any) -> Field:
    return Field(name, np.dtype(dtype), tuple(shape), **more)


def file_field(name: str, kind: str = "", **more: Any) -> Field:
    return field_of(name, np.uint8, (-1,), kind=kind, encoding=FILE, **more)


def of_kind(schema: Schema, *kinds: str) -> list[str]:
    return [name for name, field in schema.items() if field.kind in kinds]


def listed(schema: Schema) -> str:
    return ", ".join(map(str, schema.values())) or "no fields"


def hollow(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An array that has a shape and a type, and takes no memory."""
    return np.ndarray(shape, dtype, bytes(np.dtype(dtype).itemsize), 0, (0,) * len(shape))


def probe_ids(size: int, count: int = 16) -> Array:
    """The samples that are tried at the start. They are fixed, so every worker learns the same."""
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64))
