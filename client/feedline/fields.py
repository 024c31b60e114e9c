"""The forms that a field of a batch can take, beside a plain array."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

__all__ = ["Csr", "Ragged"]

Array: TypeAlias = NDArray[Any]
# The label of a token that is not learnt, as torch's and Transformers' losses take it.
NO_LOSS = -100


class Ragged:
    """Samples of different shapes, laid end to end in one flat array.

    It has a length, and indexing gives a view of one sample.

    Examples:
        >>> import numpy as np
        >>> tokens = fl.Ragged(np.array([7, 8, 9]), np.array([[1], [2]]))
        >>> tokens[1].tolist(), tokens.to_padded(0).tolist()
        ([8, 9], [[7, 0], [8, 9]])

    Args:
        values: All the samples' values, in one dimension.
        shapes: A row with each sample's shape. It stays on the host even when `values` is on a
            GPU.
    """

    __slots__ = ("_offsets", "shapes", "values")

    def __init__(self, values: Any, shapes: Array) -> None:
        self.values = values
        self.shapes = shapes
        self._offsets: Array | None = None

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

    def to_padded(self, fill: float = 0, *, at_least: int | Sequence[int] = 0) -> Any:
        """Gives a new array of shape `(n, *largest)`, with each sample at the start of its row.

        Args:
            fill: What the rest of a row holds.
            at_least: The least size of a row, along all its axes or along each.
        """
        largest = np.maximum(self.shapes.max(axis=0, initial=0), at_least)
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


class Csr:
    """A sparse matrix with a row for each sample, in compressed sparse row form, as in SciPy.

    Examples:
        >>> import numpy as np
        >>> rows = fl.Csr(np.array([5.0]), np.array([2]), np.array([0, 0, 1]), (2, 3))
        >>> rows.to_scipy().toarray().tolist()
        [[0.0, 0.0, 0.0], [0.0, 0.0, 5.0]]

    Args:
        data: The values that are stored, row after row.
        indices: The column of each of those.
        indptr: Where each row starts in `data`, and then where the last one ends.
        shape: The numbers of rows and of columns.
    """

    __slots__ = ("data", "indices", "indptr", "shape")

    def __init__(self, data: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> None:
        self.data = data
        self.indices = indices
        self.indptr = indptr
        self.shape = shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice) -> Csr:
        """Consecutive rows, whose data and indices are views."""
        rows = range(len(self))[index]
        if isinstance(rows, int) or rows.step != 1:
            raise IndexError("a Csr can only be sliced, with a step of 1; see to_scipy()")
        indptr = self.indptr[rows.start : rows.start + len(rows) + 1]
        part = slice(int(indptr[0]), int(indptr[-1]))
        shape = (len(rows), self.shape[1])
        return Csr(self.data[part], self.indices[part], indptr - part.start, shape)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_matrix` that shares the data."""
        sparse = importlib.import_module("scipy.sparse")
        return sparse.csr_matrix((self.data, self.indices, self.indptr), self.shape)

    def __repr__(self) -> str:
        return f"Csr({self.shape[0]} by {self.shape[1]}, {len(self.data)} values)"


Column: TypeAlias = Array | Ragged | Csr


def offsets_of(lengths: Array) -> Array:
    """The start of each of these consecutive runs, and then the end of the last."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def indices_in_runs(starts: Array, lengths: Array) -> Array:
    """All the indices of these runs, one run after another."""
    offsets = offsets_of(lengths)
    indices: Array = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    return indices


def learnt_counts(labels: Array | Ragged) -> Array:
    """For each row. Nothing predicts its first token, so that does not count."""
    if not isinstance(labels, Ragged):
        counts: Array = np.count_nonzero(labels[:, 1:] != NO_LOSS, axis=1)
        return counts
    before = offsets_of(labels.values != NO_LOSS)
    starts, stops = labels.offsets[:-1], labels.offsets[1:]
    return np.asarray(before[stops] - before[np.minimum(starts + 1, stops)])
