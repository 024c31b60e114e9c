"""Readers over an index: one for all their files, or one for each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline_server.digest import digest
from feedline_server.jit.native import copy_words
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import Reader, SourceInfo, run_lengths
from feedline_server.storage.bulk import Paths, Reads
from feedline_server.storage.filesystem import Version
from feedline_server.storage.index import Index, indexed
from feedline_server.storage.storage import Storage


class IndexedFile(Reader):
    """The index has "offsets", "lines" (the number of each sample's) and "fingerprint".

    For several files it has "firsts", the first sample of each. `others` are files that it needs.
    """

    def __init__(
        self,
        storage: Storage,
        paths: Sequence[str],
        options: object,
        build: Callable[[], Index],
        others: Sequence[str] = (),
    ) -> None:
        self._storage, self._paths = storage, paths
        self._versions = storage.each(paths[0], storage.version, paths)
        self._index = indexed(storage, [*paths, *others], options, build)
        self._firsts = self._index.get("firsts", [0])
        stamp = digest(np.array(self._versions))
        self.info = SourceInfo(
            IdMap(len(self._index["lines"])), {}, self._index["fingerprint"], stamp
        )

    def name(self, record: int) -> str:
        path = self._paths[int(np.searchsorted(self._firsts, record, "right")) - 1]
        return f"{path}, line {self._index['lines'][record]}"

    def lengths(self, name: str, records: Array) -> Array:
        return run_lengths(self._index["offsets"], records)

    def _check_unchanged(self, records: Array) -> None:
        is_one = len(self._paths) == 1
        files = [0] if is_one else np.unique(np.searchsorted(self._firsts, records, "right") - 1)
        for file in files:
            self._storage.read(self._paths[file], self._versions[file], ())


def indexes_of(
    storage: Storage, paths: Sequence[str], index_of: Callable[[str], Index]
) -> list[Index]:
    indexes = []
    with contextlib.ExitStack() as stack:
        if len(paths) > 1:
            doing = f"indexing {paths[0]} and {len(paths) - 1} more"
            stack.enter_context(storage.activity.stage(doing, len(paths), "files"))
        for path in paths:
            indexes.append(index_of(path))
            storage.activity.advance(1, "files")
    return indexes


def index_of_file(
    storage: Storage, path: str, options: object, build: Callable[[], Index]
) -> Index:
    """With the "version" that the file had before, so that any later change shows in a read."""
    version = storage.version(path)
    return indexed(storage, [path], options, build) | {"version": version}


class ManyFiles(Reader):
    """Each index has "count" and "fingerprint". A subclass adds the schema to its `info`."""

    def __init__(self, storage: Storage, paths: list[str], indexes: list[Index]) -> None:
        self._storage, self._paths, self._indexes = storage, paths, indexes
        self._versions = [Version(*each["version"]) for each in indexes]
        self._firsts = offsets_of(np.array([index["count"] for index in self._indexes]))
        if not (size := int(self._firsts[-1])):
            raise DataError(
                f"{paths[0]} holds no samples" + ", nor do the others" * bool(paths[1:])
            )
        fingerprint = digest(*(index["fingerprint"].encode() for index in self._indexes))
        self._listed, self._version_table = Paths.of(paths), np.array(self._versions)
        self.info = SourceInfo(IdMap(size), {}, fingerprint, digest(self._version_table))

    def _check_unchanged(self, files: Array) -> None:
        """For samples that are taken from the indexes. `files` has the file of each."""

        def check(rows: list[int]) -> list[bytes]:
            for file in used[rows].tolist():
                self._storage.read(self._paths[file], self._versions[file], ())
            return [b""] * len(rows)

        used = np.flatnonzero(np.bincount(files))
        reads = Reads(self._listed, used, self._version_table[used], np.zeros((len(used), 2), int))
        self._storage.read_batch(self._paths[0], reads, check)

    def _warn_of_oversize(self, sizes_in: Callable[[Index], Array | int]) -> None:
        large = [np.flatnonzero(sizes_in(index) > limits.SAMPLE_BYTES) for index in self._indexes]
        records = np.concatenate(
            [first + rows for first, rows in zip(self._firsts, large, strict=False)]
        )
        if len(records):
            warning = (
                f"{len(records)} of the samples, such as {self.name(records[0])}, are over the "
                f"limit of {limits.SAMPLE_BYTES} bytes. They are delivered, but may exhaust a "
                "worker"
            )
            self.info = replace(self.info, warnings=[warning])

    def _files_and_rows(self, records: Array) -> tuple[Array, Array]:
        """Each sample's file, and its number in that file."""
        files = np.searchsorted(self._firsts, records, "right") - 1
        return files, records - self._firsts[files]

    def _places(self, records: Array) -> list[tuple[int, int]]:
        files, rows = self._files_and_rows(records)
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
