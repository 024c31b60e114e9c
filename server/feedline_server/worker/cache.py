"""A worker's memory for images, which keeps what it has.

Under shuffling the least recently used image is the likeliest to be needed next, so eviction would
hardly ever hit. Room is taken only from a data set that nobody reads, or that has over its share,
and from images that have long been asked of other workers.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline.fields import Array

# What Python and the allocator add to an entry.
_ENTRY_BYTES = 400


@dataclass(slots=True)
class _Entry:
    size: int
    # The shelf's count of lookups at the last one for this.
    wanted: int
    # None while it is being made, or if it turned out not to be worth keeping.
    array: Array | None = None
    address: int = 0


@dataclass(eq=False)
class Shelf:
    """One data set's images of one kind."""

    # How long it keeps its claim once it has no user.
    grace: float
    # The one that was wanted longest ago comes first.
    entries: collections.OrderedDict[Hashable, _Entry] = field(
        default_factory=collections.OrderedDict
    )
    # After this many lookups for others, an entry loses its claim.
    patience: float = math.inf
    lookups: int = 0
    admissions: int = 0
    bytes: int = 0
    users: int = 0
    left: float = 0.0


class Cache:
    """Nothing writes to an array once it is in here, and its readers may outlast its removal."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._shelves: dict[Hashable, Shelf] = {}
        self.bytes = self.hits = self.misses = 0

    @contextlib.contextmanager
    def shelf(self, name: Hashable, grace: float) -> Iterator[Shelf]:
        with self._lock:
            shelf = self._shelves.setdefault(name, Shelf(grace))
            shelf.users += 1
        try:
            yield shelf
        finally:
            with self._lock:
                shelf.users, shelf.left = shelf.users - 1, time.monotonic()
                self._shelves = {n: s for n, s in self._shelves.items() if s.users or s.entries}

    def find(self, shelf: Shelf, keys: Sequence[Hashable]) -> tuple[Array, list[Array]]:
        """The address of each key's array, or 0, and the arrays that were found."""
        with self._lock:
            shelf.lookups += len(keys)
            addresses, arrays = np.zeros(len(keys), np.int64), []
            for place, entry in enumerate(map(shelf.entries.get, keys)):
                if entry:
                    entry.wanted = shelf.lookups
                    shelf.entries.move_to_end(keys[place])
                    if entry.array is not None:
                        addresses[place] = entry.address
                        arrays.append(entry.array)
            self.hits += len(arrays)
            self.misses += len(keys) - len(arrays)
            return addresses, arrays

    def reserve(self, shelf: Shelf, key: Hashable, size: int) -> bool:
        """Whether the caller should make the entry, and then `fill` it."""
        size += _ENTRY_BYTES
        with self._lock:
            if key in shelf.entries or size > self._capacity:
                return False
            while self.bytes + size > self._capacity:
                oldest = next(iter(shelf.entries.values()), None)
                if oldest and shelf.lookups - oldest.wanted > shelf.patience:
                    self._resize(shelf, -shelf.entries.popitem(last=False)[1].size)
                elif giver := self._giver(shelf, size):
                    self._resize(giver, -giver.entries.popitem()[1].size)
                else:
                    return False
            shelf.entries[key] = _Entry(size, shelf.lookups)
            shelf.admissions += 1
            self._resize(shelf, size)
            return True

    def fill(self, shelf: Shelf, key: Hashable, array: Array | None) -> None:
        with self._lock:
            if entry := shelf.entries.get(key):
                size = _ENTRY_BYTES + (0 if array is None else array.nbytes)
                self._resize(shelf, size - entry.size)
                entry.array, entry.size = array, size
                entry.address = 0 if array is None else array.ctypes.data

    def abandon(self, shelf: Shelf, keys: Sequence[Hashable]) -> None:
        """Gives up reservations that will not be filled, so that they can be made again."""
        with self._lock:
            for key in keys:
                if entry := shelf.entries.pop(key, None):
                    self._resize(shelf, -entry.size)

    def room_for(self, shelf: Shelf) -> float:
        """About how many entries it can come to hold, to judge by those that it has."""
        with self._lock:
            rivals = [each for each in self._others(shelf) if not _is_idle(each)]
            free = self._capacity - sum(each.bytes for each in rivals)
            room = max(free, self._capacity // (len(rivals) + 1))
            return room * len(shelf.entries) / max(shelf.bytes, 1)

    def _resize(self, shelf: Shelf, change: int) -> None:
        shelf.bytes += change
        self.bytes += change

    def _giver(self, taker: Shelf, size: int) -> Shelf | None:
        others = self._others(taker)
        if idle := list(filter(_is_idle, others)):
            return min(idle, key=lambda each: each.left)
        share = self._capacity // (len(others) + 1)
        largest = max(others, key=lambda each: each.bytes, default=None)
        return largest if taker.bytes + size <= share else None

    def _others(self, shelf: Shelf) -> list[Shelf]:
        return [each for each in self._shelves.values() if each.entries and each is not shelf]


def _is_idle(shelf: Shelf) -> bool:
    return not shelf.users and time.monotonic() - shelf.left >= shelf.grace
