"""The trainer's side of batch memory: a buffer is reused only once nothing refers to it.

No Python code runs as a batch is freed, because Python drops a Ctrl-C that lands in a finalizer.
"""

from __future__ import annotations

import collections
import mmap
import os
import weakref
from collections.abc import Iterable

import numpy as np

from feedline.fields import Array, Csr, Ragged
from feedline.wire import local
from feedline.wire.layout import Listed, WireColumn, arrays_of

# Past this many in the trainer's hands, batches are copied out, so that workers never run dry.
HELD_SEGMENTS = 4
# An array is small if the largest beside it is this many times its size.
_SMALL_FACTOR = 8


def detach_small(columns: dict[str, WireColumn]) -> dict[str, WireColumn]:
    """Copies the small arrays out of their buffer, so that keeping labels keeps no images."""

    def detached(column: WireColumn) -> WireColumn:
        if isinstance(column, Listed):
            return Listed(detached(column.items), column.counts.copy())
        arrays = [each.copy() if each.nbytes <= small else each for each in arrays_of(column)[1]]
        if isinstance(column, Csr):
            return Csr(arrays[0], arrays[1], arrays[2], column.shape)
        return Ragged(*arrays) if isinstance(column, Ragged) else arrays[0]

    sizes = (array.nbytes for column in columns.values() for array in arrays_of(column)[1])
    small = max(sizes) // _SMALL_FACTOR
    return {name: detached(column) for name, column in columns.items()}


class Segments:
    """The shared memory of one stream. Only the trainer's thread uses it."""

    def __init__(self) -> None:
        self._mappings: dict[int, mmap.mmap] = {}
        # A weak reference to the root array of each segment in use. The link's credit and
        # HELD_SEGMENTS keep them few.
        self._leases: dict[int, weakref.ref[Array]] = {}
        self._held: set[int] = set()
        self._seen_by_child: set[int] = set()

    def add(self, segment: int, descriptor: int) -> None:
        try:
            self._mappings[segment] = local.map_segment(descriptor)
        finally:
            os.close(descriptor)

    def drop(self, segments: Iterable[int]) -> None:
        for segment in segments:
            self._mappings.pop(segment, None)

    def lease(self, segment: int, size: int) -> Array:
        """The root array of a segment. NumPy makes every view of it refer to it."""
        root = np.frombuffer(self._mappings[segment], np.uint8, size)
        self._leases[segment] = weakref.ref(root)
        return root

    def hand_out(self, segment: int, root: Array) -> Array:
        """The array to give to the trainer: the root, or a copy if it already holds its share."""
        if len(self._held.difference(self._unused())) >= HELD_SEGMENTS:
            return root.copy()
        self._held.add(segment)
        return root

    def take_returns(self) -> tuple[list[int], list[int]]:
        """The segments that the worker may write again, and those that it never may."""
        released: list[int] = []
        retired: list[int] = []
        for segment in self._unused():
            del self._leases[segment]
            self._held.discard(segment)
            (retired if segment in self._seen_by_child else released).append(segment)
        self._seen_by_child.difference_update(retired)
        self.drop(retired)
        return released, retired

    def before_fork(self) -> None:
        """A child shares the batches that exist now, and may keep them longer than the parent."""
        self._seen_by_child.update(self._held)

    def clear(self) -> None:
        """Unmaps what no batch uses. The rest goes when its batch does."""
        self._mappings.clear()

    def _unused(self) -> list[int]:
        return [segment for segment, root in self._leases.items() if root() is None]


class _Loan(weakref.ref[Array]):
    """A weak reference to a batch's root array, which carries the memory under that array."""

    __slots__ = ("memory",)
    memory: Array
    # A weak reference would use the hash of the array, which has none.
    __hash__ = object.__hash__


class PrivateBuffers:
    """Private memory for batches that arrive as bytes. Reuse saves the cost of fresh pages."""

    def __init__(self) -> None:
        self._free: collections.deque[_Loan] = collections.deque(maxlen=HELD_SEGMENTS)
        self._lent: dict[_Loan, _Loan] = {}

    def take(self, size: int) -> Array:
        memory = self._free.pop().memory if self._free else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty(size + size // 8, np.uint8)
        # Through a memoryview, so that views refer to this root and not to `memory`.
        root = np.frombuffer(memory.data, np.uint8, size)
        # When the root goes, two built-in methods move its loan from `_lent` to `_free`.
        loan = _Loan(root, self._free.append)
        loan.memory = memory
        self._lent[_Loan(root, self._lent.pop)] = loan
        return root

    def clear(self) -> None:
        self._free = collections.deque(maxlen=0)
        self._lent.clear()
