"""A worker's memory for images, which keeps what it has.

Under shuffling the least recently used image is the likeliest to be needed next, so eviction would
hardly ever hit. Room is taken only from a data set that nobody reads, or that has over its share.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from feedline.fields import Array

# What Python and the allocator add to an entry.
_ENTRY_BYTES = 400


@dataclass(eq=False)
class Shelf:
    """One data set's images of one kind."""

    # How long it keeps its claim once it has no user.
    grace: float
    # With its size. None is one that is being made, or that turned out not to be worth keeping.
    entries: dict[Hashable, tuple[Array | None, int]] = field(default_factory=dict)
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

    def find(self, shelf: Shelf, key: Hashable) -> Array | None:
        with self._lock:
            found, _ = shelf.entries.get(key, (None, 0))
            self.hits += found is not None
            self.misses += found is None
            return found

    def reserve(self, shelf: Shelf, key: Hashable, size: int) -> bool:
        """Whether the caller should make the entry, and then `fill` it."""
        size += _ENTRY_BYTES
        with self._lock:
            if key in shelf.entries or size > self._capacity:
                return False
            while self.bytes + size > self._capacity:
                if (giver := self._giver(shelf, size)) is None:
                    return False
                self._resize(giver, -giver.entries.popitem()[1][1])
            shelf.entries[key] = None, size
            self._resize(shelf, size)
            return True

    def fill(self, shelf: Shelf, key: Hashable, array: Array | None) -> None:
        with self._lock:
            if key in shelf.entries:
                size = _ENTRY_BYTES + (0 if array is None else array.nbytes)
                self._resize(shelf, size - shelf.entries[key][1])
                shelf.entries[key] = array, size

    def _resize(self, shelf: Shelf, change: int) -> None:
        shelf.bytes += change
        self.bytes += change

    def _giver(self, taker: Shelf, size: int) -> Shelf | None:
        now = time.monotonic()
        others = [each for each in self._shelves.values() if each.entries and each is not taker]
        if idle := [each for each in others if not each.users and now - each.left >= each.grace]:
            return min(idle, key=lambda each: each.left)
        share = self._capacity // (len(others) + 1)
        largest = max(others, key=lambda each: each.bytes, default=None)
        return largest if taker.bytes + size <= share else None
