"""A data set's seek index: for each JPEG, the marks from which its blocks can be found.

It is a folder of index files, one for each run of ids. Each image's marks have a checksum that
covers the image's bytes too, so marks that are stale or damaged are never used.
"""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from feedline.fields import Array, offsets_of
from feedline_server.jit.compiled import compiled
from feedline_server.jit.hashing import hash_64
from feedline_server.jit.native import words_at
from feedline_server.storage import index
from feedline_server.storage.blobs import Blobs, Marks
from feedline_server.storage.filesystem import cache_folder

FORMAT_VERSION = 1
IDS_PER_FILE = 4096
# So that a running job finds an index that is built meanwhile.
_LOOK_AGAIN_SECONDS = 10.0
_LACKING, _STALE = 1, 2
_FAULTS = {_LACKING: "lacks some samples", _STALE: "is stale or damaged"}
_ARRAYS = {"offsets": np.int64, "checksums": np.uint64, "marks": np.int64}
_log = logging.getLogger(__name__)


def _checksum(image: bytes, marks: Array) -> int:
    return xxhash.xxh3_64_intdigest(marks.data, xxhash.xxh3_64_intdigest(image))


@compiled
def find_marks(parts: Array, wanted: Array, spans: Array, faults: Array) -> None:
    """`wanted` has each image's file and place in the index, and its address, size and hash."""
    for row in range(len(wanted)):
        number, at, image, size, known = wanted[row]
        offsets, checksums, count, marks, mark_count = parts[number]
        if not (offsets and size):
            continue
        if at >= count:
            faults[row] = _LACKING
            continue
        start, end = words_at(offsets, count + 1)[at : at + 2]
        if start == end:
            continue
        faults[row] = _STALE
        if 0 <= start < end <= mark_count:
            seed = np.uint64(known) if known else hash_64(image, size, 0)
            checksum = hash_64(marks + 8 * start, 8 * (end - start), seed)
            if np.int64(checksum) == words_at(checksums, count)[at]:
                spans[row, 0], spans[row, 1], faults[row] = marks + 8 * start, end - start, 0


class SeekIndex:
    """It is named after the data set's place. A link by its fingerprint serves copies elsewhere."""

    def __init__(self, place: str, fingerprint: str, stamp: str, size: int) -> None:
        place = place if "://" in place else os.path.realpath(place)
        self.folder = (
            cache_folder() / "seeks" / xxhash.xxh3_128_hexdigest(json.dumps(place).encode())
        )
        self._link = self.folder.with_name(f"copy-{fingerprint}")
        self._place = place
        self._state = [FORMAT_VERSION, fingerprint, stamp]
        files = -(-size // IDS_PER_FILE)
        # Each file's addresses, and its contents. The pair is replaced, as batches hold on to it.
        self._loaded: tuple[Array, dict[int, index.Index]] = np.zeros((files, 5), np.int64), {}
        # When to open each file, which is never again if it is sound.
        self._due = np.full(files, -np.inf)
        self._loading = threading.Lock()
        self._has_warned = False

    @property
    def is_absent(self) -> bool:
        """As far as any batch has yet found."""
        return not self._loaded[1]

    def marks_for(self, ids: Array, images: Blobs) -> Marks:
        numbers, places = np.divmod(ids, IDS_PER_FILE)
        with self._loading:
            if len(due := numbers[self._due[numbers] <= time.monotonic()]):
                self._load(set(due.tolist()))
            loaded = self._loaded
        spans, faults = np.zeros((len(ids), 2), np.int64), np.zeros(len(ids), np.int64)
        if not loaded[1]:
            return Marks(spans, None)
        wanted = np.column_stack([numbers, places, images.addresses, images.sizes, images.hashes])
        find_marks(loaded[0], wanted, spans, faults)
        if faults.any():
            doubted, again = numbers[faults > 0], time.monotonic() + _LOOK_AGAIN_SECONDS
            self._due[doubted] = np.minimum(self._due[doubted], again)
            self._warn(_FAULTS[faults.max()])
        return Marks(spans, loaded)

    def has(self, number: int) -> index.Index | None:
        """A file's contents, if it is whole and was made of the data set as it is now."""
        try:
            state, part = index.load(self._path(self.folder, number))
        except (OSError, ValueError):
            return None
        return part if state == self._state else None

    def write(self, number: int, entries: Sequence[tuple[Array, int]]) -> index.Index:
        """Takes what `entry` gave for each of the file's ids."""
        marks = [each for each, _ in entries]
        part = {
            "offsets": offsets_of(np.array(list(map(len, marks)), np.int64)),
            "checksums": np.array([checksum for _, checksum in entries], np.uint64),
            "marks": np.concatenate(marks),
        }
        index.save(self._path(self.folder, number), self._state, part)
        return part

    @staticmethod
    def entry(image: bytes, marks: Array) -> tuple[Array, int]:
        return marks, _checksum(image, marks)

    def finish(self, files: int) -> None:
        """Removes what is left of a larger data set, and lets copies find the index."""
        wanted = {self._path(self.folder, number) for number in range(files)}
        for path in set(self.folder.glob("*.index")) - wanted:
            path.unlink()
        self._link.unlink(missing_ok=True)
        self._link.symlink_to(self.folder.name)

    def _load(self, numbers: set[int]) -> None:
        found = {number: part for number in numbers if (part := self._part(number))}
        self._due[list(numbers)] = time.monotonic() + _LOOK_AGAIN_SECONDS
        self._due[list(found)] = np.inf
        table = self._loaded[0].copy()
        for number, part in found.items():
            offsets, checksums, marks = (part[name].ctypes.data for name in _ARRAYS)
            table[number] = offsets, checksums, len(part["checksums"]), marks, len(part["marks"])
        self._loaded = table, self._loaded[1] | found

    def _part(self, number: int) -> index.Index | None:
        try:
            folder = self.folder if self.folder.exists() else self._link
            # Not read through, as all of a large index may be gigabytes.
            state, part = index.load(self._path(folder, number), verify=False)
            if state[0] != FORMAT_VERSION:
                raise ValueError("it has another format")
            is_typed = all((part[n].dtype, part[n].ndim) == (t, 1) for n, t in _ARRAYS.items())
            if not is_typed or len(part["checksums"]) != len(part["offsets"]) - 1:
                raise ValueError("its header is wrong")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            self._warn(f"is damaged or cannot be read ({error})")
            return None
        return part

    def _path(self, folder: Path, number: int) -> Path:
        return folder / f"{number:06}.index"

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "the seek index of %r %s, and is ignored there; run `feedline index` again",
                *(self._place, problem),
                extra={"event": "index_ignored"},
            )
