"""Reads text files, which may be compressed with gzip, bzip2, xz or Zstandard."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from xopen import xopen

from feedline.errors import DataError, FeedlineError
from feedline.wire import limits
from feedline_server.storage.bad_lines import BadLines
from feedline_server.storage.storage import Storage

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
    warnings: list[str] | None = None,
    strip: bool = True,
) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number.

    Without `strip`, they lose only their line ends. Those that are not UTF-8 go to `bad`, or
    with none given are raised at the end.
    """
    returns, first_return, feeds, after_return = 0, 0, 0, False
    with (
        contextlib.nullcontext(bad) if bad else BadLines(path) as faults,
        decompressed(storage, path) as binary,
        io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline="") as file,
    ):
        for number, line in enumerate(iter(partial(file.readline, limits.SAMPLE_BYTES), ""), 1):
            if len(line) == limits.SAMPLE_BYTES:
                raise DataError(f"{path}, line {number}: it is over {limits.SAMPLE_BYTES} bytes")
            stripped = line.strip()
            if after_return and stripped:
                returns, first_return = returns + 1, first_return or number - 1
            after_return, feeds = line[-1] == "\r" and bool(stripped), feeds + (line[-1] == "\n")
            if "\0" in line or not (line.isascii() or _is_utf8(line)):
                faults.add(number, NOT_UTF_8 + ", with no NUL character" * ("\0" in line))
                if number == 1 and line.startswith(_UTF_16_MARKS):  # So is all the rest.
                    break
            elif stripped:
                yield number, stripped if strip else line.rstrip("\r\n")
    if returns and feeds and warnings is not None:
        warnings.append(
            f"{path}, line {first_return}: a lone carriage return cuts it in two, as other lines "
            f"end in line feeds ({returns} in all). If it is not meant as a line's end, remove it"
        )


def _is_utf8(line: str) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in line)
