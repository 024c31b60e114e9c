"""Reads text files, which may be compressed, and gathers the faults of their lines."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from xopen import xopen

from feedline.errors import DataError, FeedlineError
from feedline.wire import limits
from feedline_server.storage.storage import Storage

# A file with more is in some other format, and reading on would tell nothing new.
MOST = 10_000


class BadLinesError(DataError):
    """Its message has the first fault, and `lines` has them all."""

    def __init__(self, lines: BadLines) -> None:
        number, fault = min(lines.faults)
        more = len(lines.faults) - 1
        others = f". `feedline check` lists this and {more:,} more" if more else ""
        super().__init__(f"{lines.path}, line {number}: {fault}{others}")
        self.lines = lines


class BadLines:
    """As a context manager, it refuses the file at the end if there was any fault."""

    def __init__(self, path: str) -> None:
        self.path = path
        # Each line's number, and what is wrong with it and what to do.
        self.faults: list[tuple[int, str]] = []

    def add(self, number: int, fault: str) -> None:
        self.faults.append((number, fault))
        if len(self.faults) >= MOST:
            raise BadLinesError(self) from None

    def __enter__(self) -> BadLines:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if self.faults and raised is None:
            raise BadLinesError(self)


NOT_UTF_8 = "this is not UTF-8; save it as UTF-8"
_UTF_16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
# Text that begins with the three letters by which xopen knows bzip2.
_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")


@contextlib.contextmanager
def decompressed(storage: Storage, path: str) -> Iterator[BinaryIO]:
    with storage.stream(path) as file:
        if _LIKE_BZIP2.match(file.peek(10)):  # type: ignore[attr-defined]
            yield file
            return
        with xopen(file, "rb", threads=0) as opened:
            yield file if opened is file else io.BufferedReader(_Checked(opened, path), 1 << 20)


class _Checked(io.RawIOBase):
    """Each decompressor has errors of its own, and some look like faults of the storage."""

    def __init__(self, file: Any, path: str) -> None:
        self._file, self._path = file, path

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        try:
            return int(self._file.readinto(target))
        except Exception as error:
            if isinstance(error, FeedlineError | MemoryError) or getattr(error, "errno", None):
                raise
            raise DataError(
                f"{self._path} cannot be decompressed ({error}); copy or compress it again"
            ) from None


def lines(
    storage: Storage,
    path: str,
    bad: BadLines | None = None,
    strip: bool = True,
) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number.

    Without `strip`, they lose only their line ends. Those that are not UTF-8 go to `bad`, or
    with none given are raised at the end.
    """
    with (
        contextlib.nullcontext(bad) if bad else BadLines(path) as faults,
        decompressed(storage, path) as binary,
        io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline="\n") as file,
    ):
        for number, line in enumerate(_raw_lines(file), 1):
            if len(line) >= limits.SAMPLE_BYTES:
                raise DataError(f"{path}, line {number}: it is over {limits.SAMPLE_BYTES} bytes")
            stripped = line.strip()
            if "\0" in line or not (line.isascii() or _is_utf8(line)):
                faults.add(number, NOT_UTF_8 + ", with no NUL character" * ("\0" in line))
                if number == 1 and line.startswith(_UTF_16_MARKS):  # So is all the rest.
                    break
            elif stripped:
                yield number, stripped if strip else line.strip("\r\n")


def _raw_lines(file: io.TextIOWrapper) -> Iterator[str]:
    """Carriage returns end lines only in a file that has no line feed between its lines."""
    read = partial(file.readline, limits.SAMPLE_BYTES)
    first, second = read(), read()
    is_whole = not (first.endswith("\n") and second)
    if is_whole and first.count("\r") > first.count("\n"):
        return io.StringIO(first + second + file.read(), newline="")
    return itertools.chain(filter(None, (first, second)), iter(read, ""))


def _is_utf8(line: str) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in line)
