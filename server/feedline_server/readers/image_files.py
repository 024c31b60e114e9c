"""A data set with one file for each image, however the files were listed."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline.wire.layout import check_size
from feedline_server.readers.base import Samples, digest
from feedline_server.readers.storage import Storage, Version

MISSING = Version(-1, 0)


class ImageFiles:
    def __init__(
        self,
        storage: Storage,
        root: str,
        paths: Sequence[str],
        versions: Sequence[Version],
        labels: Array,
        classes: Sequence[str] = (),
        warnings: Sequence[str] = (),
    ) -> None:
        self._storage = storage
        self._root = root
        # One block of bytes takes a fraction of the memory of a million strings.
        encoded = [os.fsencode(path) for path in paths]
        self._paths = b"".join(encoded)
        self._offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        self._versions = np.array(versions, np.int64)
        self._labels = labels
        self.size = len(paths)
        self.classes = classes
        self.warnings = warnings
        self.fingerprint = digest(self._paths, self._offsets, self._versions[:, 0], labels)
        self.stamp = digest(self._versions[:, 1])

    def name(self, sample_id: int) -> str:
        path = self._paths[self._offsets[sample_id] : self._offsets[sample_id + 1]]
        return os.path.join(self._root, os.fsdecode(path))

    def read(self, ids: Array) -> Samples:
        sizes = self._versions[ids, 0]
        check_size(sizes[sizes <= limits.SAMPLE_BYTES].sum())
        samples = Samples([b""] * len(ids), {"label": self._labels[ids]})
        versions = map(Version._make, self._versions[ids].tolist())
        for row, (sample_id, version) in enumerate(zip(ids.tolist(), versions, strict=True)):
            if version == MISSING:
                samples.failures[row] = "there is no such file"
            elif version.size > limits.SAMPLE_BYTES:
                samples.failures[row] = f"it is over the limit of {limits.SAMPLE_BYTES} bytes"
            else:
                try:
                    whole = [(0, version.size)]
                    (samples.images[row],) = self._storage.read(
                        self.name(sample_id), version, whole
                    )
                except PermissionError:
                    samples.failures[row] = "the worker has no permission to read it"
        return samples
