"""A data set's seek index: for each JPEG, the marks from which its blocks can be found.

It is a folder of index files, one for each run of ids. Each image's marks have a checksum that
covers the image's bytes too, so marks that are stale or damaged are never used.
"""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from feedline.fields import Array, offsets_of
from feedline_server.readers import index
from feedline_server.readers.store import cache_folder

FORMAT_VERSION = 1
IDS_PER_FILE = 4096
# So that a running job finds an index that is built meanwhile.
_LOOK_AGAIN_SECONDS = 10.0
_log = logging.getLogger(__name__)


def _checksum(image: bytes, marks: Array) -> int:
    return xxhash.xxh3_64_intdigest(marks.data, xxhash.xxh3_64_intdigest(image))


class SeekIndex:
    """It is named after the data set's place. A link by its fingerprint serves copies elsewhere."""

    def __init__(self, place: str, fingerprint: str, stamp: str) -> None:
        place = place if "://" in place else os.path.realpath(place)
        self.folder = (
            cache_folder() / "seeks" / xxhash.xxh3_128_hexdigest(json.dumps(place).encode())
        )
        self._link = self.folder.with_name(f"copy-{fingerprint}")
        self._place = place
        self._state = [FORMAT_VERSION, fingerprint, stamp]
        self._parts: dict[int, index.Index] = {}
        # When each file was last found absent or wanting.
        self._doubted: dict[int, float] = {}
        self._has_warned = False

    def marks_for(self, ids: Array, images: Sequence[bytes | Array]) -> list[Array | None]:
        found: list[Array | None] = [None] * len(images)
        numbers, places = np.divmod(ids, IDS_PER_FILE)
        parts = {number: self._part(number) for number in set(numbers.tolist())}
        for row, (number, at) in enumerate(zip(numbers.tolist(), places.tolist(), strict=True)):
            part, image = parts[number], images[row]
            if part is None or not isinstance(image, bytes) or not image:
                continue
            if at >= len(part["checksums"]):
                self._doubt(number, "lacks some samples")
            elif len(marks := part["marks"][part["offsets"][at] : part["offsets"][at + 1]]):
                if _checksum(image, marks) == part["checksums"][at]:
                    found[row] = marks
                else:
                    self._doubt(number, "is stale or damaged")
        return found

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

    def _part(self, number: int) -> index.Index | None:
        known, doubted = self._parts.get(number), self._doubted.get(number)
        if known if doubted is None else time.monotonic() - doubted < _LOOK_AGAIN_SECONDS:
            return known
        self._doubted[number] = time.monotonic()
        try:
            folder = self.folder if self.folder.exists() else self._link
            # Not read through, as all of a large index may be gigabytes.
            state, part = index.load(self._path(folder, number), verify=False)
            if state[0] != FORMAT_VERSION:
                raise ValueError("it has another format")
            forms = [(part[name].dtype, part[name].ndim) for name in ("marks", "offsets")]
            if forms != [(np.int64, 1)] * 2 or part["checksums"].shape != (
                len(part["offsets"]) - 1,
            ):
                raise ValueError("its header is wrong")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            self._doubt(number, f"is damaged or cannot be read ({error})")
            return None
        self._parts[number] = part
        self._doubted.pop(number, None)
        return part

    def _path(self, folder: Path, number: int) -> Path:
        return folder / f"{number:06}.index"

    def _doubt(self, number: int, problem: str) -> None:
        self._doubted.setdefault(number, time.monotonic())
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "the seek index of %r %s, and is ignored there; run `feedline index` again",
                *(self._place, problem),
                extra={"event": "index_ignored"},
            )
