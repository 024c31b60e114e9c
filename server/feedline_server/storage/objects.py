"""Object stores as a file system, within the data roots."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import xxhash

from feedline.errors import AccessError, UnavailableError
from feedline.wire.urls import URL_STARTS, redacted, split_query
from feedline_server.storage.filesystem import (
    MISSING,
    THIS_THREAD,
    Traffic,
    Version,
    changed,
    outside,
    pool_of,
)
from feedline_server.storage.seekable import Seekable
from feedline_server.storage.stores.base import (
    REQUESTS_AT_ONCE,
    STORES,
    DeniedError,
    Listing,
    Stat,
    Store,
)

_STREAMED_AT_ONCE = 4 << 20
# A longer range is fetched in parts of this size, side by side.
_BYTES_PER_REQUEST = 8 << 20
# For fewer files of a folder, asking for each costs less than its listing might.
_FEWEST_LISTED = 4
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Objects:
    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = tuple(r if r in URL_STARTS else _kind_of(r).root(r) for r in roots)
        self.traffic = Traffic()
        self._requests = pool_of(REQUESTS_AT_ONCE, "store")
        # These wait for nothing but the store, so any thread may wait for them.
        self._parts = pool_of(REQUESTS_AT_ONCE // 4, "store-part")
        check = functools.partial(_checked, self._roots)
        self._stores = functools.lru_cache(64)(lambda kind, name: kind(name, check))
        self._twins: dict[str, Objects] = {}
        # By folder and by URL, within `remembering`.
        self._listings: dict[str, Listing] | None = None
        self._stats: dict[str, Stat] | None = None
        self._pins: dict[str, str] | None = None

    def with_own_connections(self) -> Objects:
        return Objects(self._roots)

    def within(self, root: str) -> Objects:
        """With the same counts, and another root."""
        if (twin := self._twins.get(root)) is None:
            twin = self._twins[root] = Objects([root])
            twin.traffic, twin._requests, twin._parts = self.traffic, self._requests, self._parts
        return twin

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile each folder is listed once, and its listing stands for its objects' states.

        Each revision is pinned once, too.
        """
        before = self._listings, self._stats, self._pins
        if self._listings is None:
            self._listings, self._stats, self._pins = {}, {}, {}
        try:
            yield
        finally:
            self._listings, self._stats, self._pins = before

    @property
    def is_remembering(self) -> bool:
        return self._listings is not None

    def concurrently(
        self, read: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> list[_Result]:
        items = list(items)
        if THIS_THREAD.works_alone or len(items) < 2:
            return list(map(read, items))
        return list(self._requests.map(read, items))

    def version(self, path: str) -> Version:
        return _version_of(self._stat(path))

    def versions(self, paths: Sequence[str]) -> list[Version]:
        # A listing gives a thousand for the price of one.
        counts = collections.Counter(map(os.path.dirname, paths))
        known = self._listings or ()
        folders = [f for f, count in counts.items() if count >= _FEWEST_LISTED or f in known]
        listings = self.concurrently(self._listing_if_allowed, folders)
        listed = {f: each[1] for f, each in zip(folders, listings, strict=True) if each}
        unlisted = list({path for path in paths if listed.get(os.path.dirname(path)) is None})
        asked = dict(zip(unlisted, self.concurrently(self.version_if_any, unlisted), strict=True))

        def version_of(path: str) -> Version:
            if (files := listed.get(os.path.dirname(path))) is None:
                return asked[path]
            stat = files.get(os.path.basename(path))
            return MISSING if stat is None else _version_of(stat)

        return list(map(version_of, paths))

    def version_if_any(self, path: str) -> Version:
        try:
            return self.version(path)
        except FileNotFoundError:
            return MISSING
        except DeniedError as error:
            if not error.lacks_right:
                raise
            return MISSING  # S3 says this of a missing object too, to those who may not list.

    def exists(self, path: str) -> bool:
        """As an object or a folder, as far as this worker may know."""
        with contextlib.suppress(AccessError, FileNotFoundError):
            if not path.endswith("/"):
                self.version(path)
                return True
        with contextlib.suppress(AccessError, FileNotFoundError):
            return any(self.listing(path))
        return False

    def is_folder(self, path: str) -> bool:
        """Whether it ends in a slash, or else is no object and has entries."""
        if split_query(path)[1]:
            return False
        if path.endswith("/"):
            return True
        # An empty object may mark a folder, as in an Azure account that has real ones.
        if self.version_if_any(path).size > 0:
            return False
        return any(self._listing_if_allowed(path) or ())

    def identity(self, path: str) -> tuple[str, list[int]]:
        """The name is empty if the numbers are of the content alone."""
        stat = self._stat(path)
        if not (stat.tag or stat.modified):  # Nothing would show a change.
            return path, [stat.size, int.from_bytes(os.urandom(7), "little")]
        tag = [xxhash.xxh3_128_intdigest(stat.tag.encode())] if stat.tag else [stat.modified]
        return "" if stat.is_digest else path, [stat.size, *tag]

    def entries(
        self, folder: str, wanted: Callable[[str], bool]
    ) -> tuple[list[str], dict[str, Version]]:
        folders, files = self.listing(folder)
        kept = {name for name in (*folders, *files) if name[0] != "." and wanted(name)}
        return sorted(kept.intersection(folders)), {
            name: _version_of(files[name]) for name in sorted(kept & files.keys())
        }

    def stream(self, path: str) -> BinaryIO:
        version = self.version(path)
        fetch = functools.partial(self.fetch, path, version)
        return io.BufferedReader(Seekable(fetch, version.size), _STREAMED_AT_ONCE)

    def read(self, path: str, version: Version, spans: Sequence[Sequence[int]]) -> list[bytes]:
        return self.concurrently(lambda span: bytes(self.fetch(path, version, *span)), spans)

    def fetch(self, path: str, version: Version, offset: int, size: int) -> Any:
        """A buffer of exactly these bytes, from an object that must still have this version."""
        if not size:
            return b""
        if size > 2 * _BYTES_PER_REQUEST:
            starts, stop = range(offset, offset + size, _BYTES_PER_REQUEST), offset + size
            spans = [(start, min(_BYTES_PER_REQUEST, stop - start)) for start in starts]
            return b"".join(self._parts.map(lambda s: self.fetch(path, version, *s), spans))
        try:
            data, stat = self.get(path, offset, offset + size)
        except FileNotFoundError:
            raise changed(redacted(path), "was removed") from None
        except UnavailableError:
            # A range past the end of an object that has shrunk fails like an outage.
            if self._store(path).stat(path).size != version.size:
                raise changed(redacted(path), "has changed") from None
            raise
        if not _is_still(version, stat):
            raise changed(redacted(path), "has changed")
        if len(data) != size:
            raise UnavailableError(f"a read of {redacted(path)} came back short")
        return data

    def get(self, path: str, start: int, stop: int) -> tuple[Any, Stat]:
        """Of whatever is there now, and no further than its end."""
        data, stat = self._store(path).get(path, start, stop)
        self.traffic.count(requests=1, fetched=len(data))
        return data, stat

    def put(self, path: str, file: Path) -> None:
        self._store(path).put(path, file)

    def delete(self, path: str) -> None:
        self._store(path).delete(path)

    def pinned(self, path: str) -> str:
        return self._store(path).pinned(path, {} if self._pins is None else self._pins)

    def listing(self, folder: str) -> Listing:
        store, known, folder = self._store(folder), self._listings, folder.rstrip("/")
        if known is None or (listing := known.get(folder)) is None:
            listing = store.listing(folder)
            self.traffic.count(requests=1 + sum(map(len, listing)) // 1000)
            if known is not None:
                known[folder] = listing
        return listing

    def _listing_if_allowed(self, folder: str) -> Listing | None:
        try:
            return self.listing(folder)
        except DeniedError as error:
            if not error.lacks_right:
                raise
            return None

    def _stat(self, path: str) -> Stat:
        (folder, name), listings, stats = os.path.split(path), self._listings, self._stats
        stat = listings[folder][1].get(name) if listings and folder in listings else None
        if stat is None and (stats is None or (stat := stats.get(path)) is None):
            stat = self._store(path).stat(path)
            self.traffic.count(requests=1)
            if stats is not None:
                stats[path] = stat
        return stat

    def _store(self, path: str) -> Store:
        name = _checked(self._roots, path).split("/")[2]
        store: Store = self._stores(_kind_of(path), name)
        return store


def _kind_of(url: str) -> type[Store]:
    return STORES[url.partition("://")[0]]


def _checked(roots: tuple[str, ...], url: str) -> str:
    """The URL's plain spelling, if it is within the roots."""
    for spelling in _kind_of(url).spellings(url):
        if spelling.startswith(roots):
            return spelling
    raise outside(redacted(url), roots)


def _version_of(stat: Stat) -> Version:
    """With no tag it has the time, as a negative number, so that the two are never compared."""
    if stat.tag:
        return Version(stat.size, xxhash.xxh3_64_intdigest(stat.tag.encode()) >> 1)
    return Version(stat.size, -1 - stat.modified)


def _is_still(version: Version, stat: Stat) -> bool:
    """Some stores give an ETag with an object and none in a listing, or the reverse."""
    if stat.size != version.size:
        return False
    if version.modified >= 0:
        return not stat.tag or _version_of(stat) == version
    then, now = -1 - version.modified, stat.modified
    # A listing has fractions of a second, which a header may round up.
    return not (then and now) or now - then in (0, 1)
