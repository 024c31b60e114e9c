"""Where pieces lie: in the host's own folder, or in a folder or a bucket that hosts share.

A piece is written once, under a name that says what it holds, and appears whole. So writers need
no lock: they may race, be killed or run twice.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.errors import SpecError, UnavailableError
from feedline.wire.urls import is_url
from feedline_server.storage import index, piece_file
from feedline_server.storage.filesystem import cache_folder, is_on_network
from feedline_server.storage.storage import Storage
from feedline_server.storage.stores.base import DeniedError
from feedline_server.system import sizes

SHARED_INDEX = "FEEDLINE_SHARED_INDEX"
_BOUND, _DEFAULT_BOUND = "FEEDLINE_INDEX_BYTES", "32GiB"
# What was used this lately outlasts the bound, or a data set over it would never open. Over a
# network another host may have it mapped, and would crash.
_GRACE_SECONDS, _GRACE_SECONDS_ON_NETWORK = 3600, 30 * 86400


class Listed(NamedTuple):
    # The kind of work, a slash, and a digest.
    name: str
    size: int
    # When it was written, or in a folder last used.
    time: float


class Folder(abc.ABC):
    def __init__(self, root: str) -> None:
        self.root = os.path.join(root, f"pieces-{piece_file.VERSION}")
        self.is_remote = is_url(root)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    @abc.abstractmethod
    def get(self, name: str, start: int, stop: int) -> tuple[Any, int]:
        """As many of these bytes as the piece has, and its size. It may raise FileNotFoundError."""

    @abc.abstractmethod
    def put(self, name: str, parts: Sequence[Any], replaces: bool = False) -> None: ...

    @abc.abstractmethod
    def delete(self, name: str) -> None: ...

    @abc.abstractmethod
    def listing(self) -> Iterator[Listed]:
        """With what killed writers have left."""


class DiskFolder(Folder):
    def __init__(self, root: str, mode: int = 0o777) -> None:
        super().__init__(root)
        self._mode = mode

    def get(self, name: str, start: int, stop: int) -> tuple[Any, int]:
        try:
            with open(self.path(name), "rb") as file:
                file.seek(start)
                return file.read(stop - start), os.fstat(file.fileno()).st_size
        except NotADirectoryError as error:
            raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None

    def mapped(self, name: str) -> memoryview:
        with open(self.path(name), "rb") as file:
            return index.contents_of(file.fileno())

    def put(self, name: str, parts: Sequence[Any], replaces: bool = False) -> None:
        path = Path(self.path(name))
        Path(self.root).parent.mkdir(self._mode, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        try:
            with open(partial, "xb") as file:
                file.writelines(parts)
            # Over a network, replacing a file would crash another host that has it mapped.
            if not replaces:
                with contextlib.suppress(OSError):  # It exists, or the disk has no links.
                    os.link(partial, path)
            if replaces or not path.exists():
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        Path(self.path(name)).unlink(missing_ok=True)

    def listing(self) -> Iterator[Listed]:
        for path in Path(self.root).glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                yield Listed(f"{path.parent.name}/{path.name}", status.st_size, status.st_mtime)


class BucketFolder(Folder):
    def __init__(self, root: str, storage: Storage) -> None:
        super().__init__(root)
        # It is the worker's own, so it need not be among the data roots.
        self._objects = storage.objects.within(root)

    def get(self, name: str, start: int, stop: int) -> tuple[Any, int]:
        try:
            data, stat = self._objects.get(self.path(name), start, stop)
        except DeniedError as error:
            if not error.lacks_right:
                raise
            # S3 says this of a missing object too, to those who may not list.
            raise FileNotFoundError(errno.ENOENT, "No such object", self.path(name)) from None
        except UnavailableError:
            # A store refuses a range that begins past the end.
            if (size := self._objects.version(self.path(name)).size) > start:
                raise
            return b"", size
        return data, stat.size

    def put(self, name: str, parts: Sequence[Any], replaces: bool = False) -> None:
        with tempfile.NamedTemporaryFile(prefix="feedline-piece-") as file:
            file.writelines(parts)
            file.flush()
            self._objects.put(self.path(name), Path(file.name))

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._objects.delete(self.path(name))

    def listing(self) -> Iterator[Listed]:
        for kind in self._objects.listing(self.root)[0]:
            for name, stat in self._objects.listing(self.path(kind))[1].items():
                yield Listed(f"{kind}/{name}", stat.size, stat.modified)


def own_folder() -> DiskFolder:
    return DiskFolder(str(cache_folder()), 0o700)


def shared_folder(storage: Storage) -> Folder | None:
    if not (root := os.environ.get(SHARED_INDEX)):
        return None
    if is_url(root):
        return BucketFolder(root, storage)
    if re.match(r"\w\w+:/", root):
        raise SpecError(f"{SHARED_INDEX}={root} is neither a folder nor the URL of a bucket")
    return DiskFolder(os.path.abspath(os.path.expanduser(root)))


def trim_own_folder() -> None:
    """Deletes what was used longest ago, until the host's indexes are within their bound."""
    try:
        room = sizes.size(os.environ.get(_BOUND) or _DEFAULT_BOUND)
    except ValueError as error:
        raise SpecError(f"{_BOUND}: {error}") from None
    folder, files = cache_folder(), []
    grace = _GRACE_SECONDS_ON_NETWORK if is_on_network(folder) else _GRACE_SECONDS
    if os.path.realpath(os.environ.get(SHARED_INDEX) or "/") == os.path.realpath(folder):
        return
    for path in (*folder.glob("pieces-*/*/*"), *folder.glob("*.index"), *folder.glob("*.partial")):
        with contextlib.suppress(OSError):
            files.append((path.stat().st_mtime, path.stat().st_size, path))
    for used, size, path in sorted(files, reverse=True):
        room -= size
        if (room < 0 or path.suffix == ".partial") and used < time.time() - grace:
            with contextlib.suppress(OSError):
                path.unlink()
