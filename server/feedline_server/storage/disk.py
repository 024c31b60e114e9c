"""Local files. A path is checked before any other use, so that no error tells what lies outside."""

from __future__ import annotations

import errno
import functools
import os
import stat
import sys
from collections.abc import Callable, Sequence
from typing import BinaryIO

from feedline.errors import DataError, UnavailableError
from feedline_server.storage.filesystem import MISSING, MISSING_ERRORS, Version, changed, outside


class Disk:
    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = tuple(os.path.join(os.path.realpath(root), "") for root in roots)
        self._unrestricted = "/" in self._roots

    def version(self, path: str) -> Version:
        with self.stream(path) as file:
            return _version_of(os.fstat(file.fileno()))

    def versions(self, paths: Sequence[str]) -> list[Version]:
        check_folder = functools.cache(self._check)

        def of(path: str) -> Version:
            check_folder(path.rpartition("/")[0] or "/")
            return self._version_if_any(path)

        return list(map(of, paths))

    def exists(self, path: str) -> bool:
        return self._is_allowed(path) and os.path.lexists(path)

    def identity(self, path: str) -> tuple[str, list[int]]:
        with self.stream(path) as file:
            status = os.fstat(file.fileno())
        return os.path.realpath(path), [*_version_of(status), status.st_ctime_ns]

    def entries(
        self, folder: str, wanted: Callable[[str], bool]
    ) -> tuple[list[str], dict[str, Version]]:
        self._check(folder)
        folders, files = [], {}
        with os.scandir(folder) as listing:
            for entry in sorted(listing, key=lambda entry: entry.name):
                if entry.name[0] == "." or not wanted(entry.name):
                    continue
                if entry.is_symlink():
                    self._check(entry.path)
                if entry.is_dir():
                    folders.append(entry.name)
                else:
                    files[entry.name] = self._version_if_any(entry.path)
        return folders, files

    def stream(self, path: str) -> BinaryIO:
        self._check(path)
        return open(self._open(path), "rb")

    def read(self, path: str, version: Version, spans: Sequence[Sequence[int]]) -> list[bytes]:
        try:
            descriptor = self._open(path)
        except OSError as error:
            if error.errno in MISSING_ERRORS:
                raise changed(path, "was removed") from None
            raise
        try:
            parts = [os.pread(descriptor, size, offset) for offset, size in spans]
            # Afterwards, so that a write during the read shows too.
            if _version_of(os.fstat(descriptor)) != version:
                raise changed(path, "has changed")
        finally:
            os.close(descriptor)
        if any(len(part) != size for part, (_, size) in zip(parts, spans, strict=True)):
            raise UnavailableError(f"a read of {path} came back short")
        return parts

    @property
    def roots(self) -> Sequence[str]:
        """Each ends in a slash."""
        return ["/"] if self._unrestricted else self._roots

    def _version_if_any(self, path: str) -> Version:
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                self._check(path)
                status = os.stat(path)
        except OSError as error:
            if error.errno in (*MISSING_ERRORS, errno.ENAMETOOLONG):
                return MISSING
            raise
        return _version_of(status) if stat.S_ISREG(status.st_mode) else MISSING

    def _open(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not block.
        try:
            if not self._unrestricted:
                # What was opened, since a link may have been swapped in after the check.
                link = f"/proc/self/fd/{descriptor}"
                self._check(path, os.readlink(link) if sys.platform == "linux" else None)
            if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
                remedy = f"; for the files in it, pass a pattern such as {path}/*" * stat.S_ISDIR(
                    mode
                )
                raise DataError(f"{path} is not a regular file{remedy}")
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _check(self, path: str, real: str | None = None) -> None:
        if not self._is_allowed(path, real):
            raise outside(path, self._roots)

    def _is_allowed(self, path: str, real: str | None = None) -> bool:
        return self._unrestricted or f"{real or os.path.realpath(path)}/".startswith(self._roots)


def _version_of(status: os.stat_result) -> Version:
    return Version(status.st_size, status.st_mtime_ns)
