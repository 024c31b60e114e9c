"""The only way that readers reach files and objects, which keeps them inside the data roots."""

from __future__ import annotations

import copy
import io
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np

from feedline.wire.layout import check_size
from feedline.wire.urls import is_url
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.block_cache import BlockCache, Loaders
from feedline_server.storage.bulk import Reads, read_in_bulk
from feedline_server.storage.disk import Disk
from feedline_server.storage.filesystem import FileSystem, Version
from feedline_server.storage.filesystem import as_data_errors as as_data_errors
from feedline_server.storage.index import Index
from feedline_server.storage.objects import Objects
from feedline_server.system.activity import Activity

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class LongBuildError(Exception):
    """The caller did not allow for this much indexing."""


class Storage:
    def __init__(self, roots: Iterable[str], disk_cache_bytes: int = 0) -> None:
        self.roots = roots = tuple(roots)
        self._disk = Disk([root for root in roots if not is_url(root)])
        self.objects = Objects([root for root in roots if is_url(root)])
        self.cache, self.loaders = BlockCache(disk_cache_bytes), Loaders()
        # Of the opening of a source.
        self.activity = Activity()
        # How many more bytes may be indexed. Past that, `spend` raises LongBuildError.
        self.indexable_bytes = math.inf
        # Whether an index that cannot be written where it belongs is an error.
        self.must_keep = False
        # Whether only some of a data set's files are opened, to index them.
        self.has_some_files = False

    def for_source(self, activity: Activity, indexable_bytes: float = math.inf) -> Storage:
        """With threads and connections of its own, so that a slow source holds no other up."""
        own = copy.copy(self)
        own.objects, own.loaders = self.objects.with_own_connections(), Loaders()
        own.activity, own.indexable_bytes = activity, indexable_bytes
        return own

    def spend(self, size: int) -> None:
        """Before this many bytes are indexed."""
        self.indexable_bytes -= size
        if self.indexable_bytes < 0:
            raise LongBuildError

    def at(self, path: str) -> FileSystem:
        return self.objects if is_url(path) else self._disk

    def version(self, path: str) -> Version:
        return self.at(path).version(path)

    def stream(self, path: str) -> BinaryIO:
        file = self.at(path).stream(path)
        self.activity.follow(cast(io.BufferedReader, file).raw.tell)
        return file

    def versions(self, paths: Sequence[str]) -> list[Version]:
        """Of files that must exist."""
        if is_url(paths[0]):
            self.objects.versions(list(filter(is_url, paths)))  # One listing may tell them all.
        return self.each(paths[0], self.version, paths)

    def versions_unlisted(self, paths: Sequence[str]) -> list[Version]:
        """MISSING for those that do not exist. For a few files of folders that may be huge."""
        urls, local = list(filter(is_url, paths)), [path for path in paths if not is_url(path)]
        found = [
            *self.objects.concurrently(self.objects.version_if_any, urls),
            *self._disk.versions(local),
        ]
        return list(map(dict(zip([*urls, *local], found, strict=True)).__getitem__, paths))

    def read(self, path: str, version: Version, spans: Sequence[Sequence[int]]) -> list[bytes]:
        if not is_url(path):
            return self._disk.read(path, version, spans)
        return self.objects.concurrently(lambda span: self._cached(path, version, *span), spans)

    def _cached(self, path: str, version: Version, offset: int, size: int) -> bytes:
        def fetch() -> Index:
            return {"bytes": np.frombuffer(self.fetch(path, version, offset, size), np.uint8)}

        key = f"{path}\0{version.size}\0{version.modified}\0{offset}\0{size}"
        return bytes(self.cache.get(key, fetch)["bytes"]) if size else b""

    def fetch(self, path: str, version: Version, offset: int, size: int) -> Any:
        """A buffer of these bytes, which no cache keeps."""
        if is_url(path):
            return self.objects.fetch(path, version, offset, size)
        return self._disk.read(path, version, [(offset, size)])[0]

    def read_batch(
        self, path: str, reads: Reads, read_rest: Callable[[list[int]], list[bytes]]
    ) -> Blobs:
        """All at once if `path` is local. `read_rest` gets the rows that were not read that way."""
        check_size(reads.spans[:, 1].sum())
        blobs = Blobs(reads.spans[:, 1])
        is_local = not is_url(path)
        if is_local:  # `read_rest` names the fault of any read that this does not make.
            done = read_in_bulk(reads, self._disk.roots, blobs)
        else:
            done = np.zeros(len(blobs), bool)
            self.objects.traffic.count(used=int(blobs.sizes.sum()))
        if rest := np.flatnonzero(~done).tolist():
            for row, data in zip(rest, read_rest(rest), strict=True):
                blobs.put(row, data)
        return blobs

    def each(
        self, path: str, read: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> list[_Result]:
        """Maps, all at once where reads of `path` mostly wait."""
        if is_url(path):
            return self.objects.concurrently(read, items)
        return list(map(read, items))

    def exists(self, path: str) -> bool:
        """On the disk, and within the data roots."""
        return not is_url(path) and self._disk.exists(path)

    def is_folder(self, path: str) -> bool:
        if is_url(path):
            return self.objects.is_folder(path)
        return path.endswith("/") or (self.exists(path) and os.path.isdir(path))
