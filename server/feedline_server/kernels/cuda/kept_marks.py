"""The marks of JPEGs that have no seek index, so that only their first epoch walks them.

They go by the hash of a file's bytes, and so cannot be stale. The loops over a batch are `map` and
`zip`, which run no Python for each image.
"""

from __future__ import annotations

import itertools
import threading
import time

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.codecs.images import ADDRESS, BASELINE, FORM, LENGTH, MARK_COUNT, Images
from feedline_server.codecs.jpeg.marks import marks_of
from feedline_server.kernels.backend import Rendering, RunTasks, in_tasks
from feedline_server.storage.blobs import Marks

# What Python and the allocator add to an entry.
_ENTRY_BYTES = 320
_PATIENCE_SECONDS = 1800.0
_WALKS_PER_TASK = 8


class KeptMarks:
    """When full it keeps what it has, as under shuffling eviction would leave hardly any hits.

    It then drops only the marks that nobody has wanted for half an hour or more.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        # Empty for a damaged file.
        self._marks: dict[bytes, bytes] = {}
        self._wanted: set[bytes] = set()
        self._wanted_since = time.monotonic()
        self.bytes = 0

    def give_to(self, images: Images, work: Rendering, run: RunTasks) -> None:
        """Gives marks to each sound JPEG that lacks them."""

        def walk(places: Array) -> None:
            began, table = time.perf_counter(), images.table[rows[places]]
            marks, offsets = marks_of(table[:, ADDRESS], table[:, LENGTH], fewest=1)
            _put(images, rows[places], marks, np.diff(offsets))
            if self._capacity:
                self._keep(keys[places].tolist(), marks, offsets)
            work.count_time(time.perf_counter() - began, 0)

        table = images.table
        rows = np.flatnonzero((table[:, FORM] == BASELINE) & (table[:, MARK_COUNT] == 0))
        missed = np.arange(len(rows))
        if self._capacity and len(rows):
            keys = np.array(images.keys(rows), object)
            is_kept, found = self._find(keys.tolist())
            counts = np.fromiter(map(len, found), np.int64) // 8
            _put(images, rows[is_kept], np.frombuffer(b"".join(found), np.int64), counts)
            missed = missed[~is_kept]
        run(in_tasks(walk, missed, _WALKS_PER_TASK))

    def _find(self, keys: list[bytes]) -> tuple[Array, list[bytes]]:
        with self._lock:
            is_kept = list(map(self._marks.__contains__, keys))
            self._wanted.update(kept := list(itertools.compress(keys, is_kept)))
            return np.array(is_kept), list(map(self._marks.__getitem__, kept))

    def _keep(self, keys: list[bytes], marks: Array, offsets: Array) -> None:
        spans = map(slice, (8 * offsets[:-1]).tolist(), (8 * offsets[1:]).tolist())
        entries = dict(zip(keys, map(marks.tobytes().__getitem__, spans), strict=True))
        with self._lock:
            for key in entries.keys() & self._marks.keys():
                del entries[key]
            if self.bytes + _size_of(entries) > self._capacity:
                self._drop_unwanted()
            if self.bytes + _size_of(entries) <= self._capacity:
                self._marks |= entries
                self._wanted.update(entries)
                self.bytes += _size_of(entries)

    def _drop_unwanted(self) -> None:
        if time.monotonic() - self._wanted_since >= _PATIENCE_SECONDS:
            self._marks = {key: self._marks[key] for key in self._wanted}
            self._wanted, self._wanted_since = set(), time.monotonic()
            self.bytes = _size_of(self._marks)


def _size_of(entries: dict[bytes, bytes]) -> int:
    return sum(map(len, entries.values())) + _ENTRY_BYTES * len(entries)


def _put(images: Images, rows: Array, marks: Array, counts: Array) -> None:
    addresses = marks.ctypes.data + 8 * offsets_of(counts)[:-1]
    images.put_marks(rows, Marks(np.column_stack([addresses, counts]), marks))
