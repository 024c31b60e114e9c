"""Ranges of objects, kept on the local disk within a bound."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from feedline.errors import needed
from feedline_server.storage.filesystem import cache_folder

_log = logging.getLogger(__name__)


class ObjectCache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._opening: Future[bool] | None = None
        self._opening_lock = threading.Lock()
        # The library keeps several descriptors open for each thread that has called it.
        self._threads = ThreadPoolExecutor(2, "object-cache")
        # So that one request fetches a range that many samples wait for.
        self._fetching: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    @property
    def is_on(self) -> bool:
        with self._opening_lock:  # Or each thread of a first burst would open its own copy.
            if self._size and self._opening is None:
                self._opening = self._threads.submit(self._open)
        return self._opening is not None and self._opening.result()

    def pieces(
        self, key: str, length: int, wanted: Sequence[tuple[int, int]], fetch: Callable[[], bytes]
    ) -> list[bytes]:
        """The bytes at each offset and size, within a range that is fetched and kept whole."""
        if not self.is_on:
            return _cut(fetch(), wanted)
        with self._fetching.setdefault(key, threading.Lock()):
            if file := self._threads.submit(self._cache.get, key, read=True).result():
                with file:
                    if os.fstat(file.fileno()).st_size == length:  # A power cut may have cut it.
                        return [os.pread(file.fileno(), count, skip) for skip, count in wanted]
            data = fetch()
            with contextlib.suppress(OSError):  # A full disk only costs speed.
                self._threads.submit(self._cache.set, key, io.BytesIO(data), read=True).result()
        return _cut(data, wanted)

    def _open(self) -> bool:
        library = needed("diskcache", "s3", "an s3:// path")
        try:
            cache_folder().mkdir(0o700, parents=True, exist_ok=True)
            folder = cache_folder() / "objects"
            self._cache = library.FanoutCache(folder, 4, timeout=1, size_limit=self._size)
        except (OSError, sqlite3.Error) as error:
            _log.warning("objects are not cached (%s); set FEEDLINE_INDEX_DIR to a folder", error)
            return False
        return True


def _cut(data: bytes, wanted: Sequence[tuple[int, int]]) -> list[bytes]:
    return [data[skip : skip + count] for skip, count in wanted]
