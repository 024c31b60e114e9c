"""An array for each of many files, from which a batch takes rows or runs of rows.

The arrays are mapped, or read from their pieces by range, or in blocks that come and go. They are
never joined, as processes share their pages.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.wire.layout import check_size
from feedline_server.jit.native import copy_items
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.block_cache import Blocks
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import Piece
from feedline_server.storage.ranges import Ranges
from feedline_server.storage.storage import Storage


class Arrays(Protocol):
    def take(self, files: Array, rows: Array) -> Array: ...

    def runs(self, files: Array, starts: Array, counts: Array) -> Blobs:
        """The bytes of each run of rows."""

    def hold(self, files: Array, starts: Array, counts: Array) -> object:
        """Begins to fetch runs that will be read soon, and keeps them while the result lives."""


class ArraySet(Protocol):
    """Several arrays of each file, by their keys. A file that lacks one has no rows of it."""

    def __getitem__(self, key: str) -> Arrays: ...


def run_lengths_in(offsets: Arrays, files: Array, rows: Array) -> tuple[Array, Array]:
    """The start and the length of each row's run."""
    starts = offsets.take(files, rows)
    return starts, offsets.take(files, rows + 1) - starts


def _items(
    addresses: Array, counts: Array, files: Array, rows: Array, dtype: Any, shape: Sequence[int]
) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    check_size(len(rows) * size)
    data = np.empty(len(rows) * size, np.uint8)
    copy_items(addresses, counts, np.array(files, np.int64), np.array(rows, np.int64), data, size)
    items: Array = data.view(dtype).reshape(len(rows), *shape)
    return items


def _check_runs(lengths: Array, starts: Array, counts: Array) -> None:
    if ((starts < 0) | (counts < 0) | (starts + counts > lengths)).any():
        raise IndexError("a run reaches past the end of its array")


class MappedArrays:
    def __init__(self, arrays: Sequence[Array | None]) -> None:
        first = next((each for each in arrays if each is not None), np.empty(0, np.int64))
        self._arrays = [np.ascontiguousarray(first[:0] if a is None else a) for a in arrays]
        self._addresses = np.array([each.ctypes.data for each in self._arrays], np.int64)
        self._counts = np.array([len(each) for each in self._arrays], np.int64)
        self._dtype, self._shape = first.dtype, first.shape[1:]
        self._row_bytes = math.prod(self._shape) * first.itemsize

    @classmethod
    def joined(cls, several: Sequence[MappedArrays]) -> MappedArrays:
        """With all their files, end to end."""
        return cls([array for each in several for array in each._arrays])

    def take(self, files: Array, rows: Array) -> Array:
        return _items(self._addresses, self._counts, files, rows, self._dtype, self._shape)

    def runs(self, files: Array, starts: Array, counts: Array) -> Blobs:
        _check_runs(self._counts[files], starts, counts)
        check_size(int(counts.sum()) * self._row_bytes)
        addresses = self._addresses[files] + starts * self._row_bytes
        return Blobs.copied_from(addresses, counts * self._row_bytes)

    def hold(self, files: Array, starts: Array, counts: Array) -> object:
        return None


class Mapped:
    def __init__(self, indexes: Sequence[Index]) -> None:
        self._indexes = indexes

    def __getitem__(self, key: str) -> Arrays:
        return MappedArrays([each.get(key) for each in self._indexes])


# `take` reads pages of about this size, and keeps this much of each array.
_PAGE_BYTES, _KEPT_BYTES = 16 << 10, 32 << 20


class _Pages:
    """Those that have been read. It only grows, and is replaced whole, so no read needs a lock."""

    def __init__(self, count: int) -> None:
        self.addresses, self.counts = np.zeros((2, count), np.int64)
        self.owners: list[Blobs] = []
        self.size = 0


class RangedArrays:
    def __init__(self, storage: Storage, pieces: Sequence[Piece | None], key: str) -> None:
        def fetch(file: int, offset: int, size: int) -> Any:
            piece = pieces[file]
            assert piece is not None
            return piece.read(key, offset, size)

        def key_of(file: int) -> str:
            piece = pieces[file]
            return f"{piece.header.digest}\0{key}" if piece and piece.is_remote else ""

        forms: list[Any] = [piece and piece.header.arrays.get(key) for piece in pieces]
        first: Any = next(filter(None, forms), ["<i8", [0], 0])
        self._dtype, (_, *self._shape), _ = first
        self._counts = np.array([form[1][0] if form else 0 for form in forms], np.int64)
        self._row_bytes = math.prod(self._shape) * np.dtype(self._dtype).itemsize
        self._ranges = Ranges(storage, self._counts * self._row_bytes, fetch, key_of)
        self._page_rows = max(1, _PAGE_BYTES // max(self._row_bytes, 1))
        self._first_pages = offsets_of(-(-self._counts // self._page_rows))
        self._pages: _Pages | None = None
        is_remote = any(piece and piece.is_remote for piece in pieces)
        self._traffic = storage.objects.traffic if is_remote else None

    def take(self, files: Array, rows: Array) -> Array:
        _check_runs(self._counts[files], rows, np.ones_like(rows))
        if (pages := self._pages) is None or pages.size > _KEPT_BYTES:
            pages = self._pages = _Pages(int(self._first_pages[-1]))
        numbers = self._first_pages[files] + rows // self._page_rows
        if len(missing := np.unique(numbers[pages.counts[numbers] == 0])):
            own = np.searchsorted(self._first_pages, missing, "right") - 1
            starts = (missing - self._first_pages[own]) * self._page_rows
            counts = np.minimum(self._page_rows, self._counts[own] - starts)
            pages.owners.append(blobs := self._ranges.read(own, self._spans(starts, counts)))
            pages.size += len(blobs.memory)
            pages.addresses[missing] = blobs.addresses
            pages.counts[missing] = counts  # Last, as it tells other threads that a page is there.
        within = rows % self._page_rows
        return _items(pages.addresses, pages.counts, numbers, within, self._dtype, self._shape)

    def runs(self, files: Array, starts: Array, counts: Array) -> Blobs:
        _check_runs(self._counts[files], starts, counts)
        if self._traffic:
            self._traffic.count(used=int(counts.sum()) * self._row_bytes)
        return self._ranges.read(files, self._spans(starts, counts))

    def hold(self, files: Array, starts: Array, counts: Array) -> object:
        return self._ranges.hold(files, self._spans(starts, counts))

    def _spans(self, starts: Array, counts: Array) -> Array:
        spans: Array = np.column_stack([starts, counts]) * self._row_bytes
        return spans


class Ranged:
    def __init__(self, storage: Storage, pieces: Sequence[Piece | None]) -> None:
        self._storage, self._pieces = storage, pieces

    def __getitem__(self, key: str) -> Arrays:
        return RangedArrays(self._storage, self._pieces, key)


# Pieces are read whole at the opening if they are at most this many, and this large in all.
_MOST_MAPPED, _MOST_MAPPED_BYTES = 2000, 4 << 30
_MOST_FETCHED, _MOST_FETCHED_BYTES = 64, 1 << 20


def arrays_of(
    storage: Storage, pieces: Sequence[Piece | None], is_shuffled: bool = False
) -> ArraySet:
    """Mapped if that takes little time, and otherwise read by range.

    Data that `is_shuffled` in full would take a request for each sample, so it is fetched first.
    """
    distinct = {each.header.name or id(each): each for each in pieces if each}
    size = sum(each.header.size for each in distinct.values())
    most, most_bytes = _MOST_MAPPED, _MOST_MAPPED_BYTES
    if not is_shuffled and any(each.is_remote for each in distinct.values()):
        most, most_bytes = _MOST_FETCHED, _MOST_FETCHED_BYTES
    if len(distinct) > most or size > most_bytes:
        return Ranged(storage, pieces)
    wholes = dict(zip(distinct, wholes_of(storage, list(distinct.values())), strict=True))
    return Mapped([wholes[each.header.name or id(each)] if each else {} for each in pieces])


def wholes_of(storage: Storage, pieces: Sequence[Piece]) -> list[Index]:
    if any(each.is_remote for each in pieces):
        return storage.objects.concurrently(Piece.whole, pieces)
    return [each.whole() for each in pieces]


class BlockArrays:
    def __init__(self, blocks: Blocks[int], key: str) -> None:
        self._blocks, self._key = blocks, key

    def take(self, files: Array, rows: Array) -> Array:
        arrays, own = self._of(files)
        return arrays.take(own, rows)

    def runs(self, files: Array, starts: Array, counts: Array) -> Blobs:
        arrays, own = self._of(files)
        return arrays.runs(own, starts, counts)

    def hold(self, files: Array, starts: Array, counts: Array) -> object:
        return self._blocks.hold(np.unique(files).tolist())

    def _of(self, files: Array) -> tuple[MappedArrays, Array]:
        used, own = np.unique(files, return_inverse=True)
        blocks = self._blocks.loaded(used.tolist())
        return MappedArrays([each.loaded().get(self._key) for each in blocks]), own


class InBlocks:
    """Each block is a file of its own here."""

    def __init__(self, blocks: Blocks[int]) -> None:
        self.blocks = blocks

    def __getitem__(self, key: str) -> Arrays:
        return BlockArrays(self.blocks, key)
