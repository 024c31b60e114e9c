"""How a batch's columns lie in one buffer. Both transports carry these same bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.errors import FeedlineError, SpecError
from feedline.fields import Array, Column, Csr, Ragged, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits

# The first two columns, the third of a part, and one beside levels. No field can have these names.
IDS, VALID, POSITIONS, MADE = ".ids", ".valid", ".positions", ".made"
# In place of all the fields, where a worker has collated each step.
COLLATED = ".collated"
ALIGNMENT = 64


class Blank(NamedTuple):
    """Stands for an array that the caller will write in place."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Listed:
    """A list field on its way to the trainer: all the items, and how many each sample has."""

    __slots__ = ("counts", "items", "offsets")

    def __init__(self, items: Any, counts: Array) -> None:
        self.items, self.counts, self.offsets = items, counts, offsets_of(counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: int | slice) -> Any:
        """One sample's items, or a Listed of consecutive samples."""
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self.items[self.offsets[rows] : self.offsets[rows + 1]]
        items = self.items[self.offsets[rows.start] : self.offsets[rows.start + len(rows)]]
        return Listed(items, self.counts[index])


WireColumn: TypeAlias = Column | Listed


class Packed(NamedTuple):
    buffer: Array
    columns: list[pb.Column]


def pack(columns: Mapping[str, WireColumn | Blank], allocate: Callable[[int], Array]) -> Packed:
    """Lays the columns out in a buffer from `allocate`, and copies in all but the blanks."""
    described, placed, size = [], [], 0
    for name, column in columns.items():
        form, arrays = arrays_of(column)
        width = column.shape[1] if isinstance(column, Csr) else 0
        description = pb.Column(
            name=name, form=form, width=width, is_list=isinstance(column, Listed)
        )
        for array in arrays:
            description.arrays.add(dtype=array.dtype.str, shape=array.shape, offset=size)
            end = size + math.prod(array.shape) * array.dtype.itemsize
            placed.append((array, size, end))
            size = end + -end % ALIGNMENT
        described.append(description)
    check_size(size)
    buffer = allocate(size)
    for array, start, end in placed:
        if not isinstance(array, Blank):
            np.ndarray(array.shape, array.dtype, buffer, start)[...] = array
        buffer[end : end + -end % ALIGNMENT] = 0  # Nothing of an earlier use shows in the gaps.
    return Packed(buffer, described)


def check_size(size: int) -> None:
    if size > limits.BATCH_BYTES:
        raise SpecError(
            f"a batch would take {size} bytes, and the limit is {limits.BATCH_BYTES}; "
            "lower the batch size or the output size"
        )


def unpack(buffer: Array, columns: Iterable[pb.Column]) -> dict[str, WireColumn]:
    """Views of the columns, each of which keeps `buffer` alive."""
    unpacked: dict[str, WireColumn] = {}
    for column in columns:
        arrays = [_view(buffer, array) for array in column.arrays]
        if column.form == pb.FORM_CSR:
            data, indices, indptr = arrays
            unpacked[column.name] = Csr(data, indices, indptr, (len(indptr) - 1, column.width))
        else:
            rows = Ragged(*arrays[:2]) if column.form == pb.FORM_RAGGED else arrays[0]
            unpacked[column.name] = Listed(rows, arrays[-1]) if column.is_list else rows
    return unpacked


def arrays_of(column: WireColumn | Blank) -> tuple[pb.Form.ValueType, list[Any]]:
    if isinstance(column, Listed):
        form, arrays = arrays_of(column.items)
        return form, [*arrays, column.counts]
    if isinstance(column, Ragged):
        return pb.FORM_RAGGED, [column.values, column.shapes]
    if isinstance(column, Csr):
        return pb.FORM_CSR, [column.data, column.indices, column.indptr]
    return pb.FORM_DENSE, [column]


def _view(buffer: Array, array: pb.Array) -> Array:
    dtype = np.dtype(array.dtype)
    if dtype.kind not in "biuf":  # An object dtype would read the bytes as pointers.
        raise FeedlineError(f"a worker sent an array of {dtype}, which is not a type of number")
    return np.ndarray(array.shape, dtype, buffer, array.offset)
