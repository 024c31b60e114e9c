"""A copy of a wide table's numbers, row by row, in the host's index folder.

Reading a row at random from its columns misses the processor's caches once for each of them.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.digest import digest
from feedline_server.jit.compiled import compiled
from feedline_server.jit.native import LINE_BYTES, prefetch
from feedline_server.sources.formats.tables.stored import DENSE, StoredColumn
from feedline_server.storage import index
from feedline_server.storage.blocks import reused
from feedline_server.system.activity import Activity

WORD_TYPES = np.dtype(np.uint32), np.dtype(np.uint64)
_FEWEST_COLUMNS = 16
# A smaller table stays in the caches. A copy is whole in memory while it is made.
_LEAST_BYTES, _MOST_BYTES = 32 << 20, 512 << 20
# It is made once this share of the rows has been read at random, which has cost about as much.
_SHARE_BEFORE = 0.25
# Rows that are closer than this share their columns' cache lines.
_NEAR_ROWS = 16
_ROWS_AT_ONCE, _ROWS_COPIED_AT_ONCE = 16, 1024 * 16
_U = np.uintp


class ByRows:
    """Of the columns that have one number of `word`'s size in each row.

    `locate` gives records' parts and rows. `work_on` gives all that decides some columns' values.
    """

    def __init__(
        self,
        columns: Mapping[str, StoredColumn],
        word: np.dtype[np.generic],
        count: int,
        locate: Callable[[Array], tuple[Array, Array]],
        work_on: Callable[[list[str]], tuple[object, object]],
        activity: Activity,
    ) -> None:
        self._columns = [
            each
            for each in columns.values()
            if (each.form.layout, len(each.form.shape)) == (DENSE, 0)
            if np.dtype(each.form.dtype).itemsize == word.itemsize
        ]
        if not _LEAST_BYTES <= count * len(self._columns) * word.itemsize <= _MOST_BYTES:
            self._columns = []
        self._word, self._count, self._activity = word, count, activity
        self._locate, self._work_on = locate, work_on
        self._read, self._making = 0, threading.Lock()
        self._copy: Array | None = None

    def take(self, names: Container[str], records: Array) -> dict[str, Array]:
        """Those of these columns that it gives sooner than their own arrays would, if any."""
        chosen = [number for number, each in enumerate(self._columns) if each.name in names]
        if len(chosen) < _FEWEST_COLUMNS or len(records) < 2:
            return {}
        if np.abs(np.diff(records)).mean() < _NEAR_ROWS:
            return {}
        self._read += len(records)
        # Other threads go on with the columns meanwhile. The lock is kept, so it is made once.
        if self._read > _SHARE_BEFORE * self._count and self._making.acquire(blocking=False):
            self._copy = self._cached()
        if self._copy is None:
            return {}
        out = reused(len(chosen) * len(records), self._word).reshape(len(chosen), -1)
        take_columns(self._copy, np.array(records, np.int64), np.array(chosen), out)
        columns = map(self._columns.__getitem__, chosen)
        return {c.name: own.view(c.form.dtype) for c, own in zip(columns, out, strict=True)}

    def _cached(self) -> Array:
        forms = [(each.name, each.form.dtype) for each in self._columns]
        table, work = self._work_on([name for name, _ in forms])
        identity, state = ["by rows", table, forms], digest(json.dumps(work).encode())
        copy: Array = index.cached(identity, state, self._built, self._activity)["rows"]
        copy.flags.writeable = False  # As it is when mapped, or the kernel would be compiled again.
        return copy

    def _built(self) -> index.Index:
        copy = np.empty((self._count, len(self._columns)), self._word)
        for start in range(0, self._count, _ROWS_COPIED_AT_ONCE):
            places = self._locate(np.arange(start, min(start + _ROWS_COPIED_AT_ONCE, self._count)))
            values: Sequence[Array] = [np.asarray(each.take(*places)) for each in self._columns]
            copy[start : start + len(values[0])] = np.array([a.view(self._word) for a in values]).T
        return {"rows": copy}


@compiled
def take_columns(table: Array, rows: Array, columns: Array, out: Array) -> None:
    """As `table[rows][:, columns].T`. A few rows at a time fill a cache line of each column."""
    for row in rows:
        if not 0 <= row < len(table):
            raise IndexError("a copy has fewer rows than its table")
    data, size = table.ravel().view(np.uint8), table.shape[1] * table.itemsize
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        stop = min(first + _ROWS_AT_ONCE, len(rows))
        for place in range(stop, min(stop + _ROWS_AT_ONCE, len(rows))):
            for offset in range(0, size + LINE_BYTES - 1, LINE_BYTES):
                prefetch(data, rows[place] * size + offset)
        for number in range(len(columns)):
            column = _U(columns[number])
            for place in range(first, stop):
                out[_U(number), _U(place)] = table[_U(rows[_U(place)]), column]
