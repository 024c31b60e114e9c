"""Text files whose samples are all in one index, each a run of values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import Reader, SourceInfo, run_lengths
from feedline_server.storage.digest import digest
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
