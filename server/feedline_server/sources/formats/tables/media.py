"""The files that a table's column of paths names.

A long list is not looked through at each opening. As with a folder's saved listing, what was found
is trusted while the folders and a few of the files are unchanged, and any other file is checked
when it is read.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from feedline.errors import DataChangedError
from feedline.fields import Array, offsets_of
from feedline.wire.urls import is_url
from feedline_server.digest import digest
from feedline_server.sources.formats import folders
from feedline_server.sources.formats.image_files import Files, located, table_of
from feedline_server.sources.formats.recording_files import RecordingFiles, long_recording
from feedline_server.sources.formats.tables.stored import PATH
from feedline_server.storage import index
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.filesystem import MISSING, Version
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage
from feedline_server.types.base import probe_ids
from feedline_server.types.recordings import Recording

_AT_ONCE = 1 << 16
_SPOT_CHECKS, _FOLDER_CHECKS = 1000, 50_000
# In a store, these take less than the listing of this many files does.
_SPOT_CHECKS_IN_STORE, _FEWEST_KEPT_OF_STORE = 32, 10_000
# About what looking at one file costs, in bytes of indexing.
_BYTES_PER_FILE = 40


class Media(RecordingFiles):
    """`roots` has, for each of the table's files, the folder that its paths start from."""

    def __init__(
        self,
        storage: Storage,
        indexes: Sequence[Index],
        column: str,
        roots: Sequence[str],
        identity: object,
    ) -> None:
        self._storage, self._indexes, self._column, self._roots = storage, indexes, column, roots
        self._identity = ["media", identity, column, digest(*map(os.fsencode, roots))]
        first = next((path for paths in self._listed() for path in paths if path), "")
        self._root = roots[0] if len(set(roots)) == 1 else "/"
        self._is_remote = is_remote = is_url(first) or (first[:1] != "/" and is_url(roots[0]))
        count = sum(each["count"] for each in indexes)
        fewest = _FEWEST_KEPT_OF_STORE if is_remote else folders.FEWEST_FILES
        found = self._scan() if count < fewest else self._kept(count)
        super().__init__(storage, self._root, found, is_remote)
        self.fingerprint, self.stamp = found["fingerprint"], found["stamp"]
        # The rows whose files do not exist, and how many rows name a file.
        self.missing: Array = found["missing"]
        self.named: int = found["named"]

    def read(
        self, records: Array, is_hashed: bool = False, first_bytes: int | None = None
    ) -> tuple[Blobs, dict[int, str]]:
        try:
            return super().read(records, is_hashed, first_bytes)
        except DataChangedError:
            index.discard(self._identity)
            raise

    def _long(self, path: str, version: Version) -> Recording:
        discard = partial(index.discard, self._identity)
        try:
            return long_recording(self._storage, path, version, on_change=discard)
        except DataChangedError:
            discard()
            raise

    def _kept(self, count: int) -> Index:
        def scan_if_short() -> Index:
            self._storage.spend(_BYTES_PER_FILE * count)
            scans.append(True)
            return self._scan()

        scans: list[bool] = []
        state, activity = [each["fingerprint"] for each in self._indexes], self._storage.activity
        found = index.cached(self._identity, state, scan_if_short, activity)
        if scans or self._is_current(found):
            return found
        index.discard(self._identity)
        return index.cached(self._identity, state, scan_if_short, activity)

    def _is_current(self, found: Index) -> bool:
        files, missing = Files(self._storage, self._root, found), found["missing"]
        # No read would notice that a missing file has come.
        count = _SPOT_CHECKS_IN_STORE if self._is_remote else _SPOT_CHECKS
        chosen = np.concatenate(
            [probe_ids(files.count, count), missing[:: 1 + len(missing) // count]]
        )
        chosen = chosen[np.diff(found["path_offsets"])[chosen] > 0]
        # First, since this also checks the data roots.
        versions = self._storage.versions_unlisted(list(map(files.path, chosen)))
        if (np.reshape(versions, (-1, 2)) != found["versions"][chosen]).any():
            return False
        return all(_state_of(folder) == state for folder, state in found["folders"].items())

    def _listed(self) -> Iterator[list[str]]:
        for each, root in zip(self._indexes, self._roots, strict=True):
            values, offsets = each[f"values {self._column}"], each[f"offsets {self._column}"]
            # Where Hugging Face stores the bytes, the path is only a name.
            embedded = each[f"offsets {self._column.removesuffix(PATH)}"]
            for first in range(0, each["count"], _AT_ONCE):
                bounds = offsets[first : first + _AT_ONCE + 1]
                text, ends = values[bounds[0] : bounds[-1]].tobytes(), (bounds - bounds[0]).tolist()
                paths = [os.fsdecode(text[a:b]).strip() for a, b in itertools.pairwise(ends)]
                if embedded is not offsets:
                    sizes = np.diff(embedded[first : first + _AT_ONCE + 1]).tolist()
                    paths = ["" if size else path for path, size in zip(paths, sizes, strict=True)]
                if len(set(self._roots)) > 1:
                    paths = [p if not p or "://" in p else os.path.join(root, p) for p in paths]
                yield paths

    def _scan(self) -> Index:
        parts, folders = [], dict[str, list[int]]()
        count, activity = sum(each["count"] for each in self._indexes), self._storage.activity
        with activity.stage(f"looking for the files under {self._roots[0]}", count, "files"):
            for paths in self._listed():
                if len(folders) < _FOLDER_CHECKS:  # First, so that a change meanwhile shows.
                    own = {os.path.join(self._root, p.rpartition("/")[0]) for p in paths if p}
                    folders |= {folder: _state_of(folder) for folder in own - folders.keys()}
                parts.append(table_of(*located(self._storage, self._root, paths)))
                activity.advance(len(paths), "files")
        lengths = np.concatenate([np.diff(each.pop("path_offsets")) for each in parts])
        found = {key: np.concatenate([each.pop(key) for each in parts]) for key in list(parts[0])}
        sizes, times = found["versions"].T
        return found | {
            "path_offsets": offsets_of(lengths),
            "missing": np.flatnonzero((sizes == MISSING.size) & (lengths > 0)),
            "named": int(np.count_nonzero(lengths)),
            "folders": folders,
            "fingerprint": digest(sizes),
            "stamp": digest(times),
        }


def _state_of(folder: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):
        return folders.state_of(folder)
    return []
