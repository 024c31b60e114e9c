"""A text file whose samples are all in its index, each a run of values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.sources.base import Reader, run_lengths
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index, indexed
from feedline_server.storage.storage import Storage


class IndexedFile(Reader):
    """The index has "offsets", "lines" (the number of each sample's) and "fingerprint"."""

    def __init__(
        self, storage: Storage, paths: Sequence[str], options: object, build: Callable[[], Index]
    ) -> None:
        self._storage = storage
        self._path = paths[0]
        self._version = storage.version(self._path)
        self._index = indexed(storage, paths, options, build)
        self.size = len(self._index["lines"])
        self.fingerprint = self._index["fingerprint"]
        self.stamp = digest(np.array(self._version))

    def name(self, sample_id: int) -> str:
        return f"{self._path}, line {self._index['lines'][sample_id]}"

    def lengths(self, name: str, ids: Array) -> Array:
        return run_lengths(self._index["offsets"], ids)

    def _check_unchanged(self) -> None:
        self._storage.read(self._path, self._version, ())
