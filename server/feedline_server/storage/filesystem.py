"""What the local disk and object storage both offer. Each call checks the data roots itself."""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import psutil

from feedline.errors import AccessError, DataChangedError, DataError, UnavailableError

MISSING_ERRORS = (errno.ENOENT, errno.ENOTDIR)
# Asking again will not mend these. Every other fault of I/O is taken to be passing.
_LASTING = (
    *MISSING_ERRORS,
    errno.EACCES,
    errno.EPERM,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)


class Version(NamedTuple):
    size: int
    # A file's time, or a hash of an object's ETag, or else minus its time.
    modified: int


class Traffic:
    """Counts the requests to stores, the bytes that they brought, and those that samples took."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = collections.Counter[str]()

    def count(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)

    def take(self) -> collections.Counter[str]:
        """What has been counted since the last call."""
        with self._lock:
            counts, self._counts = self._counts, collections.Counter()
        return counts


class _Thread(threading.local):
    # Set where handing work to a pool could wait for ever: in a pool, or under a lock that its
    # threads may want.
    works_alone = False


THIS_THREAD = _Thread()


def pool_of(threads: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(
        threads, name, functools.partial(setattr, THIS_THREAD, "works_alone", True)
    )


MISSING = Version(-1, 0)
_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "fuse.")


class FileSystem(Protocol):
    """Faults are OSErrors, whose number tells whether they may pass."""

    def version(self, path: str) -> Version:
        """Of a file that this worker may read."""

    def versions(self, paths: Sequence[str]) -> list[Version]:
        """MISSING for those that do not exist."""

    def exists(self, path: str) -> bool:
        """As a file or a folder, within the data roots."""

    def identity(self, path: str) -> tuple[str, list[int]]:
        """The file's one true name, and numbers that any change to it changes.

        They are the same on every host that has the file at that name.
        """

    def entries(
        self, folder: str, wanted: Callable[[str], bool]
    ) -> tuple[list[str], dict[str, Version]]:
        """The wanted subfolders and files, sorted. Names that begin with a dot never are."""

    def stream(self, path: str) -> BinaryIO:
        """For reading through once."""

    def read(self, path: str, version: Version, spans: Sequence[Sequence[int]]) -> list[bytes]:
        """The bytes at each offset and size, from a file that must still have this version."""


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FEEDLINE_INDEX_DIR") or Path(cache, "feedline"))


@functools.cache
def is_on_network(folder: Path) -> bool:
    """Whether other hosts may write to it."""
    real = Path(os.path.realpath(folder))
    try:
        types = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    except OSError:
        return False
    nearest = next((types[each] for each in (real, *real.parents) if each in types), "")
    return nearest.startswith(_NETWORK_TYPES)


@contextlib.contextmanager
def as_data_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot read {error.filename or 'the data set'}: {error.strerror}"
        if error.errno in _LASTING:
            raise DataError(f"{problem}; check the path, as the worker sees it") from None
        raise UnavailableError(problem) from None


def changed(path: str, how: str) -> DataChangedError:
    return DataChangedError(
        f"{path} {how} since the job began; restore it, or start a new Loader on the new data"
    )


def outside(path: str, roots: Sequence[str]) -> AccessError:
    return AccessError(
        f"{path} is, or links to, a place outside the worker's data roots "
        f"({', '.join(roots) or 'it has none of this kind'}); start it with another --data-root"
    )
