"""A data set with one file for each image, however the files were listed."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline.wire.layout import check_size
from feedline_server.readers.base import Samples, digest
from feedline_server.readers.index import Index
from feedline_server.readers.labels import LabelledImages
from feedline_server.readers.storage import Storage
from feedline_server.readers.store import MISSING, Version


def table_of(paths: Sequence[str], versions: Sequence[Version]) -> Index:
    # One block of bytes takes a fraction of the memory of a million strings.
    encoded = [os.fsencode(path) for path in paths]
    return {
        "paths": np.frombuffer(b"".join(encoded), np.uint8),
        "path_offsets": offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded))),
        "versions": np.array(versions, np.int64),
    }


class Files:
    def __init__(self, storage: Storage, root: str, table: Index) -> None:
        self._storage = storage
        self._root = root
        self._prefix = os.path.join(root, "")
        self._paths, self._offsets = table["paths"].data, table["path_offsets"]
        self._versions = table["versions"]
        self.count = len(self._versions)
        # What a copy has too, and what it does not.
        self.contents: tuple[Array, ...] = table["paths"], self._offsets, self._versions[:, 0]
        self.times = self._versions[:, 1]

    def path(self, number: int) -> str:
        path = os.fsdecode(bytes(self._paths[self._offsets[number] : self._offsets[number + 1]]))
        return path if path.startswith("/") else self._prefix + path

    def read(self, ids: Array) -> tuple[list[bytes], dict[int, str]]:
        """Each file's bytes, and the failures by row."""
        sizes = self._versions[ids, 0]
        check_size(sizes[sizes <= limits.SAMPLE_BYTES].sum())
        failures: dict[int, str] = {}

        def read(row: int) -> bytes:
            version = Version._make(versions[row])
            if version == MISSING:
                failures[row] = "there is no such file"
            elif version.size > limits.SAMPLE_BYTES:
                failures[row] = f"it is over the limit of {limits.SAMPLE_BYTES} bytes"
            else:
                try:
                    return self._storage.read(self.path(ids[row]), version, [(0, version.size)])[0]
                except PermissionError:
                    failures[row] = "the worker has no permission to read it"
            return b""

        versions = self._versions[ids].tolist()
        return self._storage.each(self._root, read, range(len(ids))), failures


class ImageFiles(LabelledImages):
    def __init__(
        self, files: Files, index: Index, classes: Sequence[str] = (), warnings: Sequence[str] = ()
    ) -> None:
        self._files = files
        self._index = index
        self.size = files.count
        self.classes = classes
        self.warnings = warnings
        self.fingerprint = digest(*files.contents, *self._label_arrays())
        self.stamp = digest(files.times)

    def name(self, sample_id: int) -> str:
        return self._files.path(sample_id)

    def read(self, ids: Array) -> Samples:
        images, failures = self._files.read(ids)
        samples = self._labelled(ids, images)
        samples.failures = failures
        return samples


def locate(storage: Storage, root: str, listed: Sequence[str]) -> tuple[Files, list[int]]:
    """The files that a list names, and the numbers of those that do not exist."""

    def versions_of(paths: Sequence[str]) -> list[Version]:
        return storage.at(root).versions([os.path.join(root, path) for path in paths])

    paths, versions = list(listed), versions_of(listed)
    # A list that was made on Windows.
    retried = [n for n, path in enumerate(listed) if versions[n] == MISSING and "\\" in path]
    for number in retried:
        paths[number] = paths[number].replace("\\", "/")
    for number, version in zip(retried, versions_of([paths[n] for n in retried]), strict=True):
        versions[number] = version
    missing = [number for number, version in enumerate(versions) if version == MISSING]
    return Files(storage, root, table_of(paths, versions)), missing
