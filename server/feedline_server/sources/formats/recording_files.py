"""Files of sound or video. A long one is not read here, so that only its needed parts ever are."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.fields import Array
from feedline.wire.urls import is_url, redacted
from feedline_server.digest import digest
from feedline_server.sources.formats.image_files import Files
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.filesystem import Version
from feedline_server.storage.long_files import LongFile, Range
from feedline_server.storage.pieces import DataFiles
from feedline_server.storage.ranges import FileRanges
from feedline_server.storage.storage import Storage
from feedline_server.types.recordings import LARGEST_FETCHED_WHOLE, Recording

# A file of up to this many bytes is read whole, with the rest of its batch.
LONGEST_READ = 1_000_000


def long_recording(
    storage: Storage,
    path: str,
    version: Version,
    extent: Range | None = None,
    on_change: Callable[[], None] | None = None,
) -> Recording:
    name: object = redacted(path)
    if not is_url(path):
        storage.read(path, version, [])  # So that an index never stands in for the right to read.
        name = storage.at(path).identity(path)
    key = digest(json.dumps([name, version, extent]).encode())
    return Recording(LongFile(storage, path, version, key, extent, on_change))


def members_of(
    files: DataFiles, ranges: FileRanges, numbers: Array, extents: Array, *more: Any
) -> Blobs | list[Any]:
    """As `ranges.read`, but with a Recording for each long member of these files."""
    is_long = extents[:, 1] > LONGEST_READ
    if not is_long.any():
        return ranges.read(numbers, extents, *more)
    column = list[Any](ranges.read(numbers, extents * ~is_long[:, None], *more))
    for row in np.flatnonzero(is_long).tolist():
        file, (offset, size) = numbers[row], extents[row].tolist()
        path, version = files.paths[file], files.versions[file]
        column[row] = long_recording(files.storage, path, version, (offset, size))
    return column


class RecordingFiles(Files):
    def stored_sizes(self, records: Array) -> Array:
        sizes: Array = self._versions[records, 0].clip(0)
        return sizes

    def read_sizes(self, records: Array) -> Array:
        """For `recordings`."""
        sizes = self.stored_sizes(records)
        most = LARGEST_FETCHED_WHOLE if self.is_remote else LONGEST_READ
        return np.where(sizes > most, LONGEST_READ, sizes)

    def recordings(self, records: Array) -> tuple[Blobs | list[Any], dict[int, str]]:
        """As `read`, but with a Recording for each long file."""
        if not (is_long := self.stored_sizes(records) > LONGEST_READ).any():
            return self.read(records)
        short, column = np.flatnonzero(~is_long).tolist(), list[Any]([b""] * len(records))
        files, faults = self.read(records[short])
        failures = {short[row]: reason for row, reason in faults.items()}
        for row, data in zip(short, files, strict=True):
            column[row] = data
        made = dict[str, Recording]()
        for row in np.flatnonzero(is_long).tolist():
            path, version = self.path(records[row]), self._versions[records[row]].tolist()
            try:
                column[row] = made[path] = made.get(path) or self._long(path, Version(*version))
            except PermissionError:
                failures[row] = "the worker has no permission to read it"
        return column, failures

    def _long(self, path: str, version: Version) -> Recording:
        return long_recording(self._storage, path, version)
