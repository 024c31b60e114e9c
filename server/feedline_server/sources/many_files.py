"""A data set that is a run of files, each with an index of its own."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from braceexpand import braceexpand

from feedline.errors import DataError, SpecError
from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline_server.jit.native import copy_words
from feedline_server.sources.base import Reader
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index, indexed
from feedline_server.storage.storage import Storage

_MOST_FILES, _MOST_GROUPS = 100_000, 4


class ManyFiles(Reader):
    """Each index has "count" and "fingerprint"."""

    def __init__(
        self, pattern: str, storage: Storage, options: object, build: Callable[[str], Index]
    ) -> None:
        self._storage = storage
        self._paths = [path for each in _expanded(pattern) for path in storage.matches(each)]
        if not self._paths:
            raise DataError(f"no file matches {pattern}")
        if len(set(self._paths)) < len(self._paths):
            raise SpecError(f"{pattern} names a file twice, which would repeat its samples")
        self._versions = storage.each(pattern, storage.version, self._paths)
        self._indexes = []
        with contextlib.ExitStack() as stack:
            if len(self._paths) > 1:
                stage = storage.activity.stage(f"indexing {pattern}", len(self._paths), "files")
                stack.enter_context(stage)
            for path in self._paths:
                self._indexes.append(indexed(storage, [path], options, partial(build, path)))
                storage.activity.advance(1, "files")
        self._firsts = offsets_of(np.array([index["count"] for index in self._indexes]))
        self.size = int(self._firsts[-1])
        if not self.size:
            raise DataError(f"{pattern} holds no samples")
        self.fingerprint = digest(*(index["fingerprint"].encode() for index in self._indexes))
        self.stamp = digest(np.array(self._versions))

    def _warn_of_oversize(self, sizes_in: Callable[[Index], Array | int]) -> None:
        large = [np.flatnonzero(sizes_in(index) > limits.SAMPLE_BYTES) for index in self._indexes]
        ids = np.concatenate(
            [first + rows for first, rows in zip(self._firsts, large, strict=False)]
        )
        if len(ids):
            self.warnings = [
                f"{len(ids)} of the samples, such as {self.name(ids[0])}, are over the limit of "
                f"{limits.SAMPLE_BYTES} bytes. They are delivered, but may exhaust a worker"
            ]

    def _files_and_rows(self, ids: Array) -> tuple[Array, Array]:
        """Each sample's file, and its number in that file."""
        files = np.searchsorted(self._firsts, ids, "right") - 1
        return files, ids - self._firsts[files]

    def _places(self, ids: Array) -> list[tuple[int, int]]:
        files, rows = self._files_and_rows(ids)
        return list(zip(files.tolist(), rows.tolist(), strict=True))


class RowsByFile:
    """An array of int64 for each file. They are not joined, as processes share an index's pages."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = [np.ascontiguousarray(each, np.int64) for each in arrays]
        self._addresses = np.array([each.ctypes.data for each in self._arrays])
        self._lengths = np.array([len(each) for each in self._arrays])

    def take(self, files: Array, rows: Array) -> Array:
        if ((rows < 0) | (rows >= self._lengths[files])).any():
            raise IndexError("an index has fewer rows than its file has samples")
        taken = np.empty((len(rows), *self._arrays[0].shape[1:]), np.int64)
        width = math.prod(taken.shape[1:])
        copy_words(self._addresses[files] + 8 * width * rows, taken.reshape(len(rows), width))
        return taken


def _expanded(pattern: str) -> list[str]:
    # Counted first, as the library builds each group whole before it gives a name.
    ranges = re.findall(r"\{(-?\d{1,30})\.\.(-?\d{1,30})", pattern)
    most = math.prod(abs(int(high) - int(low)) + 1 for low, high in ranges)
    if (
        pattern.count("{") > _MOST_GROUPS
        or most > _MOST_FILES
        or re.search(r"\d{31}\.\.|\.\.-?\d{31}", pattern)
    ):
        raise SpecError(
            f"{pattern} has over {_MOST_GROUPS} groups, or names over {_MOST_FILES} files"
        )
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), _MOST_FILES + 1))
    except ValueError:
        raise SpecError(f"the braces of {pattern} do not match") from None
    if len(names) > _MOST_FILES:
        raise SpecError(f"{pattern} names over {_MOST_FILES} files")
    return names
