"""A file for libraries to seek in, over any way to fetch a range."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any


class Seekable(io.RawIOBase):
    """`fetch` takes an offset and a size that lie within the file, and gives a buffer."""

    def __init__(self, fetch: Callable[[int, int], Any], size: int) -> None:
        self._fetch, self._size, self._place = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._size)[whence])
        return self._place

    def read(self, size: int = -1) -> Any:
        """Gives the very buffer that was fetched, with no copy."""
        left = max(0, self._size - self._place)
        size = left if size < 0 else min(size, left)
        data = self._fetch(self._place, size) if size else b""
        self._place += len(data)
        return data

    def readinto(self, target: Any) -> int:
        data = self.read(len(target))
        target[: len(data)] = memoryview(data)
        return len(data)

    def readall(self) -> bytes:
        return bytes(self.read())
