"""Ranges of objects, kept on disk within a bound. Whatever befalls the folder only costs speed.

Each range is a file, which appears whole by a rename. There is no database and no lock, so hosts
may share the folder over NFS. Each block of a file follows its checksum, so that a small piece is
verified without reading the rest.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from feedline_server.storage.filesystem import cache_folder

_BLOCK, _CHECKSUM = 64 << 10, 8
# A file takes whole pages of the disk.
_PAGE = 4096
# This share of the bound is freed at a time, as that takes a look at every file.
_SLACK = 1 / 8
# After a failed write, nothing is kept for this long.
_PAUSE_SECONDS = 60.0
_log = logging.getLogger(__name__)


class ObjectCache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._folder = cache_folder() / "ranges"
        self._failed_at = -math.inf
        # So that one request fetches a range that many samples wait for.
        self._fetching: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def would_keep(self, length: int) -> bool:
        is_paused = time.monotonic() < self._failed_at + _PAUSE_SECONDS
        return 0 < _pages(length) * _PAGE <= self._size * (1 - _SLACK) and not is_paused

    def pieces(
        self, key: str, length: int, wanted: Sequence[tuple[int, int]], fetch: Callable[[], bytes]
    ) -> list[bytes]:
        """The bytes at each offset and size, within a range that is fetched and kept whole."""
        if not self._size:
            return _cut(fetch(), wanted)
        path = self._folder / xxhash.xxh3_128_hexdigest(os.fsencode(key))
        with self._fetching.setdefault(key, threading.Lock()):
            with contextlib.suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
                return [_piece(file.fileno(), path.name, skip, count) for skip, count in wanted]
            data = fetch()
            if self.would_keep(length):
                self._keep(path, data)
        return _cut(data, wanted)

    def _keep(self, path: Path, data: bytes) -> None:
        partial, view = path.with_suffix(f".{secrets.token_hex(8)}"), memoryview(data)
        try:
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(partial, "xb") as file:
                for number, start in enumerate(range(0, len(data), _BLOCK)):
                    block = view[start : start + _BLOCK]
                    file.writelines([_checksum(path.name, number, block), block])
            with contextlib.suppress(FileNotFoundError):  # A trim has taken it.
                partial.replace(path)
            self._count(_pages(len(data)))
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            has_warned, self._failed_at = self._failed_at > -math.inf, time.monotonic()
            if not has_warned:
                _log.warning(
                    "objects are not cached (%s); set FEEDLINE_INDEX_DIR to a folder with room",
                    error,
                )

    def _count(self, pages: int) -> None:
        """The tally has a byte for each page that any process has written since the last trim."""
        with open(self._folder / "tally", "ab", buffering=0) as tally:
            tally.write(bytes(pages))
            if os.fstat(tally.fileno()).st_size * _PAGE > self._size * _SLACK:
                tally.truncate(0)
                self._trim(self._size * (1 - _SLACK))

    def _trim(self, room: float) -> None:
        """Keeps the newest files that fit."""
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # Another process may be trimming too.
                    if entry.name != "tally":
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        for _, size, path in sorted(files, reverse=True):
            room -= math.ceil(size / _PAGE) * _PAGE
            if room < 0:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _pages(length: int) -> int:
    """Of the file that holds a range of this length."""
    return math.ceil((length + math.ceil(length / _BLOCK) * _CHECKSUM) / _PAGE)


def _checksum(name: str, number: int, block: memoryview) -> bytes:
    # Seeded, so that a sound block in the wrong place is wrong too.
    return xxhash.xxh3_64_digest(block, int(name[:16], 16) ^ number)


def _piece(descriptor: int, name: str, skip: int, count: int) -> bytes:
    """ValueError means that the file is damaged."""
    blocks = []
    for number in range(skip // _BLOCK, math.ceil((skip + count) / _BLOCK)):
        stored = memoryview(os.pread(descriptor, _CHECKSUM + _BLOCK, number * (_CHECKSUM + _BLOCK)))
        if stored[:_CHECKSUM] != _checksum(name, number, block := stored[_CHECKSUM:]):
            raise ValueError("its checksum is wrong")
        blocks.append(block[max(skip - number * _BLOCK, 0) : skip + count - number * _BLOCK])
    return b"".join(blocks)


def _cut(data: bytes, wanted: Sequence[tuple[int, int]]) -> list[bytes]:
    return [data[skip : skip + count] for skip, count in wanted]
