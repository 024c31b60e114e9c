"""A data set with one file for each image, however the files were listed."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Sequence

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline.wire.layout import check_size
from feedline_server.readers.base import Samples, digest
from feedline_server.readers.index import Index
from feedline_server.readers.labels import LabelledImages
from feedline_server.readers.storage import Storage, Version, is_missing

MISSING = Version(-1, 0)


class Files:
    def __init__(
        self, storage: Storage, root: str, paths: Sequence[str], versions: Sequence[Version]
    ) -> None:
        self._storage = storage
        self._root = root
        # One block of bytes takes a fraction of the memory of a million strings.
        encoded = [os.fsencode(path) for path in paths]
        self._paths = b"".join(encoded)
        self._offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        self._versions = np.array(versions, np.int64)
        self.count = len(paths)
        # What a copy has too, and what it does not.
        self.contents: tuple[bytes | Array, ...] = self._paths, self._offsets, self._versions[:, 0]
        self.times = self._versions[:, 1]

    def path(self, number: int) -> str:
        path = self._paths[self._offsets[number] : self._offsets[number + 1]]
        return os.path.join(self._root, os.fsdecode(path))

    def read(self, ids: Array) -> tuple[list[bytes], dict[int, str]]:
        """Each file's bytes, and the failures by row."""
        sizes = self._versions[ids, 0]
        check_size(sizes[sizes <= limits.SAMPLE_BYTES].sum())
        contents, failures = [b""] * len(ids), {}
        versions = map(Version._make, self._versions[ids].tolist())
        for row, (number, version) in enumerate(zip(ids.tolist(), versions, strict=True)):
            if version == MISSING:
                failures[row] = "there is no such file"
            elif version.size > limits.SAMPLE_BYTES:
                failures[row] = f"it is over the limit of {limits.SAMPLE_BYTES} bytes"
            else:
                try:
                    whole = [(0, version.size)]
                    (contents[row],) = self._storage.read(self.path(number), version, whole)
                except PermissionError:
                    failures[row] = "the worker has no permission to read it"
        return contents, failures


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
    check_folder = functools.cache(storage.check)

    def version_of(relative: str) -> Version:
        path = os.path.join(root, relative)
        check_folder(os.path.dirname(path))
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                storage.check(path)
                status = os.stat(path)
        except OSError as error:
            if is_missing(error):
                return MISSING
            raise
        return Version.of(status) if stat.S_ISREG(status.st_mode) else MISSING

    paths, versions = list(listed), list(map(version_of, listed))
    for number, path in enumerate(listed):
        if versions[number] == MISSING and "\\" in path:  # A list that was made on Windows.
            paths[number] = path.replace("\\", "/")
            versions[number] = version_of(paths[number])
    missing = [number for number, version in enumerate(versions) if version == MISSING]
    return Files(storage, root, paths, versions), missing
