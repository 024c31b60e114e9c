"""The only way that readers reach files, which keeps them inside the data roots."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from feedline.errors import AccessError, DataChangedError, DataError, UnavailableError

# Asking again will not mend these. Every other fault of I/O is taken to be passing.
_MISSING = (errno.ENOENT, errno.ENOTDIR)
_LASTING = (*_MISSING, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Version(NamedTuple):
    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Version:
        return cls(status.st_size, status.st_mtime_ns)


class Storage:
    def __init__(self, roots: Iterable[str]) -> None:
        self._roots = tuple(os.path.join(os.path.realpath(root), "") for root in roots)
        self._unrestricted = "/" in self._roots

    def check(self, path: str) -> None:
        """Comes before any other use of a path, so that no error tells what lies outside."""
        if not self._unrestricted:
            self._check_real(os.path.realpath(path), path)

    def open(self, path: str) -> tuple[int, Version]:
        """Opens a regular file whose path was checked. The caller closes the descriptor."""
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not block.
        try:
            if not self._unrestricted:
                # What was opened, since a link may have been swapped in after the check.
                link = f"/proc/self/fd/{descriptor}"
                real = os.readlink(link) if sys.platform == "linux" else os.path.realpath(path)
                self._check_real(real, path)
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{path} is not a regular file")
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor, Version.of(status)

    def read(self, path: str, version: Version, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        """The bytes at each offset and size, from a file that must still have this version."""
        try:
            descriptor, _ = self.open(path)
        except OSError as error:
            if error.errno in _MISSING:
                raise _changed(path, "was removed") from None
            raise
        try:
            parts = [(os.pread(descriptor, size, offset), size) for offset, size in spans]
            # Afterwards, so that a write during the read shows too.
            if Version.of(os.fstat(descriptor)) != version:
                raise _changed(path, "has changed")
        finally:
            os.close(descriptor)
        if any(len(data) != size for data, size in parts):
            raise UnavailableError(f"a read of {path} came back short")
        return [data for data, _ in parts]

    def lines(self, path: str) -> Iterator[tuple[int, str]]:
        """The lines of a text file that are not blank, stripped, each with its number."""
        self.check(path)
        with open(self.open(path)[0], encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line or not (line.isascii() or _is_utf8(line)):
                    raise DataError(f"{path}, line {number}: this is not UTF-8; save it as UTF-8")
                if stripped := line.strip():
                    yield number, stripped

    def _check_real(self, real: str, path: str) -> None:
        if not (real + "/").startswith(self._roots):
            raise AccessError(
                f"{path} is, or links to, a place outside the worker's data roots "
                f"({', '.join(self._roots)}); start the worker with another --data-root"
            )


def is_missing(error: OSError) -> bool:
    return error.errno in _MISSING


@contextlib.contextmanager
def as_data_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot read {error.filename or 'the data set'}: {error.strerror}"
        if error.errno in _LASTING:
            raise DataError(f"{problem}; check the path, as the worker sees it") from None
        raise UnavailableError(problem) from None


def _is_utf8(line: str) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in line)


def _changed(path: str, how: str) -> DataChangedError:
    return DataChangedError(
        f"{path} {how} since the job began; restore it, or start a new Loader on the new data"
    )
