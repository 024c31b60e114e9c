"""Files that are too long to read whole, as bytes that are fetched when they are looked at.

A worker hands one to a decoder's process with the ranges that it knows to be needed. That process
reads any others itself, within the same data roots, and checks the file's version as it does.
"""

from __future__ import annotations

import abc
import copy
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, Protocol, TypeAlias, cast, overload

from feedline.errors import DataChangedError
from feedline.wire.urls import is_url
from feedline_server.storage.disk import Disk
from feedline_server.storage.filesystem import FileSystem, Version, as_data_errors
from feedline_server.storage.objects import Objects
from feedline_server.storage.seekable import Seekable

# A read fetches at least this much, and twice as much each time while reads follow each other.
_LEAST_READ, _MOST_READ = 16 << 10, 4 << 20
_SEARCHED_AT_ONCE = 16 << 10
# Ranges are merged into fewer requests while they take no more than this, or than this many times
# the bytes that are needed.
_ANY_BYTES, _MOST_SHARE = 1 << 19, 1.5
Range: TypeAlias = tuple[int, int]


class Lazy(abc.ABC):
    """As much of `bytes` as the parsers of containers use."""

    size: int

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """Of a range that lies within it, and is not empty."""

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, at: int) -> int: ...
    @overload
    def __getitem__(self, at: slice) -> bytes: ...
    def __getitem__(self, at: int | slice) -> int | bytes:
        if not isinstance(at, slice):
            return self[at : at + 1 or None][0]
        start, stop, _ = at.indices(self.size)
        return self.read(start, stop) if start < stop else b""

    def startswith(self, prefix: bytes | tuple[bytes, ...], at: int = 0) -> bool:
        return self[at : at + 16].startswith(prefix)

    def find(self, word: bytes, start: int = 0, stop: int | None = None) -> int:
        stop = self.size if stop is None else min(stop, self.size)
        for at in range(start, stop, _SEARCHED_AT_ONCE):
            if (found := self[at : min(stop, at + _SEARCHED_AT_ONCE + len(word))].find(word)) >= 0:
                return at + found
        return -1


Data: TypeAlias = bytes | Lazy


class _Storage(Protocol):
    roots: tuple[str, ...]
    objects: Objects

    def read(self, path: str, version: Version, spans: Sequence[Sequence[int]]) -> list[bytes]: ...


class LongFile(Lazy):
    """A file, or the member of one that has an `extent`: its offset and its size.

    `key` names its content. `on_change` is called if the worker finds that the file has changed.
    """

    def __init__(
        self,
        storage: _Storage,
        path: str,
        version: Version,
        key: str,
        extent: Range | None = None,
        on_change: Callable[[], None] | None = None,
    ) -> None:
        self.storage: Any = storage
        self._roots, self._path, self._version = storage.roots, path, version
        self._offset, self.size = extent or (0, version.size)
        self.key, self.is_remote, self._on_change = key, is_url(path), on_change
        # Each is a start and the bytes there: those that it came with, and those of late reads.
        self._held: list[tuple[int, bytes]] = []
        self._recent: list[tuple[int, bytes]] = []
        # What a read has raised inside a library, which would take that for the file's end.
        self.fault: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"storage": None, "_on_change": None, "_recent": []}

    def holding(self, ranges: Sequence[Range]) -> LongFile:
        """A twin that has fetched these ranges too, side by side, if it is in a store."""
        clipped = ((max(start, 0), min(stop, self.size)) for start, stop in ranges)
        wanted = [(a, b) for a, b in clipped if a < b and self._at_hand(a, b) is None]
        if not (self.is_remote and wanted):
            return self
        twin, wanted = copy.copy(self), _merged(wanted)
        twin.storage, twin._on_change = self.storage, self._on_change
        starts = (start for start, _ in wanted)
        twin._held = [*self._held, *zip(starts, self._fetch(wanted), strict=True)]
        return twin

    def exactly(self, start: int, stop: int) -> bytes:
        """With no reading ahead. It stops at the end."""
        stop = min(stop, self.size)
        return self._at_hand(start, stop) or self._fetch([(start, stop)])[0]

    def read(self, start: int, stop: int) -> bytes:
        if (found := self._at_hand(start, stop)) is not None:
            return found
        first, last = self._recent[0] if self._recent else (0, b"")
        follows = first <= start < first + 2 * len(last)
        ahead = min(2 * len(last), _MOST_READ) if follows else _LEAST_READ
        kept = last[start - first :] if follows else b""
        rest = start + len(kept), min(max(stop, start + ahead), self.size)
        data = kept + self._fetch([rest])[0]
        self._recent = [(start, data), *self._recent[:2]]
        return data[: stop - start]

    def _at_hand(self, start: int, stop: int) -> bytes | None:
        for first, data in *self._recent, *self._held:
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        return None

    def _fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        spans = [(self._offset + start, stop - start) for start, stop in ranges]
        if self.is_remote and self.storage:
            self.storage.objects.traffic.count(used=sum(size for _, size in spans))
        try:
            with as_data_errors():
                files = self.storage or _files_within(self._roots, self.is_remote)
                return files.read(self._path, self._version, spans)
        except Exception as error:
            if isinstance(error, DataChangedError) and self._on_change:
                self._on_change()
            self.fault = error
            raise


@functools.lru_cache(8)
def _files_within(roots: tuple[str, ...], is_remote: bool) -> FileSystem:
    own = [root for root in roots if is_url(root) == is_remote]
    return Objects(own) if is_remote else Disk(own)


def _merged(ranges: Sequence[Range]) -> list[Range]:
    """It bridges the smallest gaps first."""
    ranges, gaps, stop = sorted(ranges), [], 0
    for number, (start, own_stop) in enumerate(ranges):
        gaps += [(max(start - stop, 0), number)] * bool(number)
        stop = max(stop, own_stop)
    needed = sum(b - a for a, b in ranges)
    room, bridged = max(_ANY_BYTES, _MOST_SHARE * needed) - needed, set()
    for gap, number in sorted(gaps):
        if (room := room - gap) >= 0:
            bridged.add(number)
    merged: list[Range] = []
    for number, (start, stop) in enumerate(ranges):
        if number in bridged:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return merged


class Zeros(Lazy):
    def __init__(self, size: int) -> None:
        self.size = size

    def read(self, start: int, stop: int) -> bytes:
        return bytes(stop - start)


class _Spliced(Lazy):
    def __init__(self, parts: Sequence[tuple[Data, int, int]]) -> None:
        self._parts, self.size = parts, sum(stop - start for _, start, stop in parts)

    def read(self, start: int, stop: int) -> bytes:
        found = []
        for data, first, last in self._parts:
            if start < last - first and stop > 0:
                found.append(data[first + max(start, 0) : min(first + stop, last)])
            start, stop = start - (last - first), stop - (last - first)
        return b"".join(found)


def part_of(data: Data, start: int, stop: int | None = None) -> Data:
    """A slice that reads nothing yet."""
    if not isinstance(data, Lazy):
        return data[start:stop]
    start, stop, _ = slice(start, stop).indices(len(data))
    return data if stop - start == len(data) else _Spliced([(data, start, max(start, stop))])


def spliced(*parts: Data) -> Data:
    """They are joined end to end."""
    if any(isinstance(each, Lazy) for each in parts):
        return _Spliced([(each, 0, len(each)) for each in parts])
    return b"".join(each[:] for each in parts)


def as_file(data: Data) -> BinaryIO:
    """For libraries that call back. A read that fails gives nothing, and leaves its `fault`."""
    if not isinstance(data, Lazy):
        return io.BytesIO(data)
    has_failed = False

    def fetch(offset: int, size: int) -> bytes:
        nonlocal has_failed
        try:
            return b"" if has_failed else data.read(offset, offset + size)
        except Exception:
            has_failed = True
            return b""

    return cast(BinaryIO, Seekable(fetch, len(data)))
