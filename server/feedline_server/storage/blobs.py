"""The files or records of a batch, in one block of memory."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.jit.native import copy_runs

# Blocks are used again, up to this much in all, as fresh pages would triple the cost of a read.
KEPT_BYTES = 128 << 20
_SMALLEST_KEPT = 1 << 20
_kept: collections.deque[Array] = collections.deque()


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
        self.memory = _block(int(offsets[-1]))
        self.starts, self.sizes = offsets[:-1], np.diff(offsets)
        self.marks: Marks | None = None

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
        return np.concatenate([self.memory[:0], *map(self._view, range(len(self)))])

    def put(self, row: int, data: bytes | Array) -> None:
        """It may be shorter than the row's room, and no longer."""
        self._view(row)[: len(data)] = np.frombuffer(data, np.uint8)
        self.sizes[row] = len(data)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: Any) -> Any:
        return self._view(row).tobytes()

    def _view(self, row: int) -> Array:
        return self.memory[self.starts[row] :][: self.sizes[row]]


def drop_kept() -> None:
    _kept.clear()


def _block(size: int) -> Array:
    if size < _SMALLEST_KEPT:
        return np.empty(size, np.uint8)
    memory = _take_kept(size)
    # Through a memoryview, so that views refer to this block and not to `memory`.
    block = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(block, _keep, memory).atexit = False
    return block


def _take_kept(size: int) -> Array:
    """Never one that is much too large, as the caller's budget counts only `size`."""
    for _ in range(len(_kept)):
        with contextlib.suppress(IndexError):
            if size <= len(memory := _kept.pop()) <= size + size // 2:
                return memory
            _kept.appendleft(memory)
    return np.empty(size + size // 4, np.uint8)


def _keep(memory: Array) -> None:
    """It takes no lock, as the garbage collector may call it anywhere."""
    _kept.append(memory)
    with contextlib.suppress(IndexError):
        while sum(map(len, _kept.copy())) > KEPT_BYTES:
            _kept.popleft()
