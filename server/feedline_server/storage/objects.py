"""S3 and its like, as a store of files."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from feedline.errors import AccessError, UnavailableError
from feedline_server.storage.filesystem import MISSING, Version, changed, outside
from feedline_server.storage.object_cache import ObjectCache
from feedline_server.storage.s3 import REQUESTS_AT_ONCE, Bucket, DeniedError

SCHEME = "s3://"

_CHUNK = 4 << 20
# The codes of a store that accepts the credentials, and gives them no right to this.
_NO_RIGHT = ("AccessDenied", "")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Objects:
    def __init__(self, roots: Sequence[str], cache_bytes: int) -> None:
        self._roots = tuple(os.path.join(root, "") for root in roots)
        self._cache_bytes = cache_bytes
        self._thread = threading.local()
        mark = functools.partial(setattr, self._thread, "is_in_pool", True)
        self._requests = ThreadPoolExecutor(REQUESTS_AT_ONCE, "s3", mark)
        self._bucket = functools.lru_cache(64)(Bucket)
        self._cache = ObjectCache(cache_bytes)

    def with_own_connections(self) -> Objects:
        return Objects(self._roots, self._cache_bytes)

    def concurrently(
        self, read: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> list[_Result]:
        if hasattr(self._thread, "is_in_pool"):  # A task that waited for others could starve them.
            return list(map(read, items))
        return list(self._requests.map(read, items))

    def version(self, path: str) -> Version:
        def first_byte(store: Any, key: str) -> Any:
            return store.get(key, options={"range": (0, 1)}).meta

        def head(store: Any, key: str) -> Any:
            return store.head(key)

        try:
            return _version_of(self._request(path, head))
        except DeniedError as error:
            if error.code:
                raise
        # Only the answer to a GET has the reason, which may lead to new credentials.
        with contextlib.suppress(UnavailableError):  # An empty object has no first byte.
            return _version_of(self._request(path, first_byte))
        return _version_of(self._request(path, head))

    def versions(self, paths: Sequence[str]) -> list[Version]:
        # A listing gives a thousand for the price of one.
        folders = list({os.path.dirname(path) for path in paths})
        listed = dict(zip(folders, self.concurrently(self._files_in, folders), strict=True))
        unlisted = list({path for path in paths if listed[os.path.dirname(path)] is None})
        asked = dict(zip(unlisted, self.concurrently(self._version_if_any, unlisted), strict=True))
        return [
            asked[path]
            if (files := listed[os.path.dirname(path)]) is None
            else files.get(os.path.basename(path), MISSING)
            for path in paths
        ]

    def exists(self, path: str) -> bool:
        """As an object or a folder, as far as this worker may know."""
        with contextlib.suppress(AccessError, FileNotFoundError):
            if not path.endswith("/"):
                self.version(path)
                return True
        with contextlib.suppress(AccessError, FileNotFoundError):
            return any(self._list(path))
        return False

    def _files_in(self, folder: str) -> dict[str, Version] | None:
        """None if there is no right to list it."""
        try:
            return self._list(folder)[1]
        except DeniedError as error:
            if error.code not in _NO_RIGHT:
                raise
            return None

    def _version_if_any(self, path: str) -> Version:
        try:
            return self.version(path)
        except FileNotFoundError:
            return MISSING
        except DeniedError as error:
            if error.code not in _NO_RIGHT:
                raise
            return MISSING  # S3 says this of a missing object too, to those who may not list.

    def identity(self, path: str) -> tuple[str, list[int]]:
        return path, list(self.version(path))

    def entries(
        self, folder: str, wanted: Callable[[str], bool]
    ) -> tuple[list[str], dict[str, Version]]:
        folders, files = self._list(folder)
        kept = {name for name in (*folders, *files) if name[0] != "." and wanted(name)}
        return sorted(kept.intersection(folders)), {
            n: files[n] for n in sorted(kept & files.keys())
        }

    def stream(self, path: str) -> BinaryIO:
        version = self.version(path)
        fetch = functools.partial(self._fetch, path, version)
        return io.BufferedReader(_Seekable(fetch, version.size), _CHUNK)

    def read(
        self, path: str, version: Version, spans: Sequence[Sequence[int]], ahead: bool = False
    ) -> list[bytes]:
        by_chunks = ahead and self._cache.would_keep(min(_CHUNK, version.size))
        # For each range to fetch, the pieces that are wanted of it: whose, from where, how long.
        pieces: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for number, (offset, size) in enumerate(spans):
            first, step = (
                (offset - offset % _CHUNK, _CHUNK) if by_chunks else (offset, max(size, 1))
            )
            for start in range(first, offset + size, step):
                length, skip = min(step, version.size - start), max(offset - start, 0)
                count = min(offset + size - start, length) - skip
                pieces.setdefault((start, length), []).append((number, skip, count))

        def cut(whole: tuple[int, int]) -> list[bytes]:
            start, length = whole
            key = f"{path}\0{version.size}\0{version.modified}\0{start}\0{length}"
            fetch = functools.partial(self._fetch, path, version, start, length)
            return self._cache.pieces(key, length, [piece[1:] for piece in pieces[whole]], fetch)

        ranges = sorted(pieces)
        found = self.concurrently(cut, ranges) if len(ranges) > 1 else list(map(cut, ranges))
        parts: list[list[bytes]] = [[] for _ in spans]
        for whole, datas in zip(ranges, found, strict=True):
            for (number, _, _), data in zip(pieces[whole], datas, strict=True):
                parts[number].append(data)
        return [b"".join(each) for each in parts]

    def _fetch(self, path: str, version: Version, offset: int, size: int) -> bytes:
        if not size:
            return b""

        def get(store: Any, key: str) -> bytes:
            result = store.get(key, options={"range": (offset, offset + size)})
            if not _is_still(version, result.meta):
                raise changed(path, "has changed")
            return bytes(result.bytes())

        try:
            data = self._request(path, get)
        except FileNotFoundError:
            raise changed(path, "was removed") from None
        except UnavailableError:
            # A range past the end of an object that has shrunk fails like an outage.
            if self.version(path).size != version.size:
                raise changed(path, "has changed") from None
            raise
        if len(data) != size:
            raise UnavailableError(f"a read of {path} came back short")
        return data

    def _list(self, folder: str) -> tuple[list[str], dict[str, Version]]:
        # The library follows the pages.
        key, listing = self._request(
            folder, lambda store, key: (key, store.list_with_delimiter(key or None))
        )
        folders = [os.path.basename(prefix) for prefix in listing["common_prefixes"]]
        # A console makes a folder as an empty object with the folder's name.
        files = [each for each in listing["objects"] if each["path"] != key]
        return folders, {os.path.basename(each["path"]): _version_of(each) for each in files}

    def _request(self, path: str, call: Callable[[Any, str], _Result]) -> _Result:
        """Calls with obstore's store and the key."""
        name, *parts = path.removeprefix(SCHEME).split("/")
        parts = [part for part in parts if part not in ("", ".")]
        if ".." in parts or not f"{SCHEME}{'/'.join([name, *parts])}/".startswith(self._roots):
            raise outside(path, self._roots)
        return self._bucket(name).request(path, lambda store: call(store, "/".join(parts)))


def _version_of(meta: Any) -> Version:
    """With no ETag it has the time, as a negative number, so that the two are never compared."""
    if meta["e_tag"]:
        return Version(meta["size"], zlib.crc32(meta["e_tag"].strip('"').encode()))
    return Version(meta["size"], -1 - _seconds_of(meta))


def _seconds_of(meta: Any) -> int:
    """0 if the store did not say."""
    return int(meta["last_modified"].timestamp())


def _is_still(version: Version, meta: Any) -> bool:
    """Some stores give an ETag with an object and none in a listing, or the reverse."""
    if meta["size"] != version.size:
        return False
    if version.modified >= 0:
        return not meta["e_tag"] or _version_of(meta) == version
    then, now = -1 - version.modified, _seconds_of(meta)
    # A listing has fractions of a second, which a header may round up.
    return not (then and now) or now - then in (0, 1)


class _Seekable(io.RawIOBase):
    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._place = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, target: Any) -> int:
        data = self._fetch(self._place, max(0, min(len(target), self._size - self._place)))
        target[: len(data)] = data
        self._place += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._place)) or b""
