"""The forms that a field of a batch can take, beside a plain array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

__all__ = ["Ragged"]

Array: TypeAlias = NDArray[Any]


class Ragged:
    """Samples of different shapes, laid end to end in one flat array.

    `shapes` has shape `(n, ndim)`. It stays in host memory even when `values` is on a GPU.
    """

    __slots__ = ("_offsets", "shapes", "values")

    def __init__(self, values: Any, shapes: Array) -> None:
        self.values = values
        self.shapes = shapes
        self._offsets: Array | None = None

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array], dtype: DTypeLike, ndim: int) -> Ragged:
        """Copies the samples into one array. There may be none, hence `dtype` and `ndim`."""
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), ndim)
        flat = [np.empty(0, dtype), *(array.ravel() for array in arrays)]
        return cls(np.concatenate(flat, dtype=dtype, casting="unsafe"), shapes)

    @property
    def offsets(self) -> Array:
        """Where each sample starts in `values`, and then where the last one ends."""
        if self._offsets is None:
            self._offsets = offsets_of(self.shapes.prod(axis=1))
        return self._offsets

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int | slice) -> Any:
        """A view of one sample, or a Ragged view of consecutive ones."""
        rows = range(len(self))[index]
        offsets = self.offsets
        if isinstance(rows, int):
            sample = self.values[offsets[rows] : offsets[rows + 1]]
            return sample.reshape(tuple(self.shapes[rows].tolist()))
        if rows.step != 1:
            raise IndexError("a Ragged can only be sliced with a step of 1")
        values = self.values[offsets[rows.start] : offsets[rows.start + len(rows)]]
        return Ragged(values, self.shapes[index])

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def to_padded(self, fill: float = 0) -> Any:
        """A new array of shape `(n, *largest)` with each sample at the start of its row."""
        largest = self.shapes.max(axis=0, initial=0)
        shape = (len(self), *largest.tolist())
        padded = np.full_like(self.values, fill, shape=shape)
        if isinstance(padded, np.ndarray) and len(largest) == 1:
            padded[np.arange(shape[1]) < self.shapes] = self.values
            return padded
        for row, sample in enumerate(self):
            padded[row][tuple(map(slice, sample.shape))] = sample
        return padded

    def __repr__(self) -> str:
        return f"Ragged({len(self)} samples, {len(self.values)} values, {self.values.dtype})"


Column: TypeAlias = Array | Ragged


def offsets_of(lengths: Array) -> Array:
    """The start of each of these consecutive runs, and then the end of the last."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
