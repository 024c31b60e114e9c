"""The files or records of a batch, in one block of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.jit.native import copy_runs
from feedline_server.storage.blocks import reused


class Marks(NamedTuple):
    # For each image: the address of its marks, and their number, which is 0 if it has none.
    spans: Array
    # Whatever those addresses point into.
    owner: object


class Blobs(Sequence[bytes]):
    """Compiled code reads them in place. Indexing gives a copy of one."""

    def __init__(self, sizes: Array) -> None:
        """With room for these sizes, and nothing in it yet."""
        offsets = offsets_of(sizes)
        self.memory = reused(int(offsets[-1]), np.uint8)
        self.starts, self.sizes = offsets[:-1], np.diff(offsets)
        self.marks: Marks | None = None
        # Of each one's bytes, by XXH3, or 0 where that is not known.
        self.hashes = np.zeros(len(sizes), np.int64)

    @classmethod
    def of(cls, items: Sequence[bytes | Array]) -> Blobs:
        blobs = cls(np.fromiter(map(len, items), np.int64, len(items)))
        for row in np.flatnonzero(blobs.sizes).tolist():
            blobs.put(row, items[row])
        return blobs

    @classmethod
    def copied_from(cls, addresses: Array, sizes: Array) -> Blobs:
        blobs = cls(sizes)
        copy_runs(addresses, blobs.sizes, blobs.memory)
        return blobs

    @property
    def addresses(self) -> Array:
        addresses: Array = self.memory.ctypes.data + self.starts
        return addresses

    def joined(self) -> Array:
        """All their bytes, end to end. It copies them only if there are gaps."""
        if self.sizes.sum() == len(self.memory):
            return self.memory
        return np.concatenate([self.memory[:0], *map(self.view, range(len(self)))])

    def put(self, row: int, data: bytes | Array) -> None:
        """It may be shorter than the row's room, and no longer."""
        self.view(row)[: len(data)] = np.frombuffer(data, np.uint8)
        self.sizes[row] = len(data)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: Any) -> Any:
        return self.view(row).tobytes()

    def view(self, row: int) -> Array:
        return self.memory[self.starts[row] :][: self.sizes[row]]


def merged_blobs(pieces: Sequence[Blobs], places: Sequence[Array]) -> Blobs:
    order = np.concatenate(places).argsort()
    addresses = np.concatenate([each.addresses for each in pieces])[order]
    blobs = Blobs.copied_from(addresses, np.concatenate([each.sizes for each in pieces])[order])
    if any(each.marks for each in pieces):
        spans = [p.marks.spans if p.marks else np.zeros((len(p), 2), np.int64) for p in pieces]
        blobs.marks = Marks(np.concatenate(spans)[order], [each.marks for each in pieces])
    return blobs
