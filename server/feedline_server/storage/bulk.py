"""Reads a batch's local files in one call, without the GIL.

It makes the checks that `Disk.read` makes, and leaves to it any read that is not plainly sound,
and all of them while its kernel is being compiled.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from feedline.fields import Array, offsets_of
from feedline.wire.urls import EVERYWHERE
from feedline_server.jit.background import TABLE, WORDS, kernel
from feedline_server.jit.compiled import inlined, lean, signed
from feedline_server.jit.hashing import hash_64
from feedline_server.jit.native import LIBC, c_function, copy
from feedline_server.storage.blobs import Blobs

_INT, _WORD = types.intc, types.intp
_open = c_function(LIBC, ["open"], _INT(_WORD, _INT))
_close = c_function(LIBC, ["close"], _INT(_INT))
_pread = c_function(LIBC, ["pread"], _WORD(_INT, _WORD, _WORD, _WORD))
_readlink = c_function(LIBC, ["readlink"], _WORD(_WORD, _WORD, _WORD))
# Linux alone has it. Unlike that of fstat, its result has one layout on every processor.
_statx = c_function(LIBC, ["statx"], _INT(_INT, _WORD, _INT, _INT, _WORD))
_EMPTY_PATH, _TYPE_TIME_AND_SIZE = 0x1000, 0x241
_FLAGS, _REGULAR = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC, stat.S_IFREG
_LONGEST_PATH, _SLASH = 4096, ord("/")
_IS_LITTLE_ENDIAN = sys.byteorder == "little"
_LINKS = np.frombuffer(b"/proc/self/fd/", np.uint8)


class Paths(NamedTuple):
    """Many paths in one block of bytes, which takes a fraction of the memory of as many strings."""

    # Put before each path that is not absolute.
    prefix: str
    names: Array
    offsets: Array

    @classmethod
    def of(cls, paths: Sequence[str]) -> Paths:
        encoded = [os.fsencode(path) for path in paths]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return cls("", np.frombuffer(b"".join(encoded), np.uint8), offsets_of(lengths))

    def path(self, number: int) -> str:
        path = os.fsdecode(self.names[self.offsets[number] : self.offsets[number + 1]].tobytes())
        return path if path.startswith(EVERYWHERE) else self.prefix + path


class Reads(NamedTuple):
    paths: Paths
    # For each read: its file's number and Version, and its offset and size there.
    files: Array
    versions: Array
    spans: Array
    # Whether to fill in `Blobs.hashes`. While the bytes are in the cache, that takes half as long.
    is_hashed: bool = False


def read_in_bulk(reads: Reads, roots: Sequence[str], blobs: Blobs) -> Array:
    """Gives whether each read was made. Each root ends in a slash."""
    done, paths, allowed = np.zeros(len(blobs), bool), reads.paths, Paths.of(roots)
    if _statx is not None and len(blobs) and read_each.is_ready():
        names = paths.offsets[reads.files], paths.offsets[reads.files + 1]
        table = np.column_stack([*names, reads.versions, reads.spans, blobs.addresses])
        prefix = np.frombuffer(os.fsencode(paths.prefix), np.uint8)
        order = np.argsort(reads.files, kind="stable")  # So that each file is opened once.
        hashes = np.zeros(len(blobs) * reads.is_hashed, np.int64)
        read_each(
            prefix, paths.names, np.ascontiguousarray(table[order]), *allowed[1:], done, hashes
        )
        if reads.is_hashed:
            blobs.hashes[order] = hashes * done
        done[order] = done.copy()
    return done


_NAMES, _OFFSETS = (types.Array(each, 1, "C", readonly=True) for each in (types.uint8, types.int64))


@kernel(types.none(_NAMES, _NAMES, TABLE, _NAMES, _OFFSETS, types.boolean[::1], WORDS))
def read_each(
    prefix: Array,
    names: Array,
    table: Array,
    roots: Array,
    root_offsets: Array,
    done: Array,
    hashes: Array,
) -> None:
    path, status = np.empty(2 * _LONGEST_PATH, np.uint8), np.empty(33, np.int64)
    # A root that is a slash alone, with no other, allows everything.
    is_restricted = not (len(root_offsets) == 2 and len(roots) == 1)
    first = 0
    while first < len(table):
        name, name_end, size, modified = (
            table[first, 0],
            table[first, 1],
            table[first, 2],
            table[first, 3],
        )
        stop = first + 1
        while stop < len(table) and table[stop, 0] == name and table[stop, 1] == name_end:
            stop += 1
        descriptor = _open_file(prefix, names[name:name_end], path)
        is_sound = (
            descriptor >= 0
            and (not is_restricted or _is_inside(descriptor, roots, root_offsets, path))
            and _has_version(descriptor, size, modified, status)
        )
        for row in range(first, stop if is_sound else first):
            offset, count, address = table[row, 4], table[row, 5], table[row, 6]
            done[row] = _pread(descriptor, address, count, offset) == count
            if len(hashes) and done[row]:
                hashes[row] = hash_64(address, count, 0)
        # Again, so that a write during the reads shows too.
        if is_sound and not _has_version(descriptor, size, modified, status):
            for row in range(first, stop):
                done[row] = False
        if descriptor >= 0:
            _close(descriptor)
        first = stop


@lean
def _open_file(prefix: Array, name: Array, path: Array) -> int:
    start = 0 if len(name) and name[0] == _SLASH else len(prefix)
    end = start + len(name)
    if end >= _LONGEST_PATH:
        return -1
    copy(path, 0, prefix, 0, start)
    copy(path, start, name, 0, len(name))
    for at in range(end):
        if not path[at]:
            return -1
    path[end] = 0
    return signed(_open(path.ctypes.data, _FLAGS))


@lean
def _is_inside(descriptor: int, roots: Array, offsets: Array, spare: Array) -> bool:
    """Goes by what was opened, since a link may have been swapped in."""
    end, rest = len(_LINKS) + 1, descriptor
    while descriptor >= 10 ** (end - len(_LINKS)):
        end += 1
    copy(spare, 0, _LINKS, 0, len(_LINKS))
    for at in range(end - 1, len(_LINKS) - 1, -1):
        spare[at], rest = 48 + rest % 10, rest // 10
    spare[end] = 0
    real = spare[_LONGEST_PATH:]
    length = _readlink(spare.ctypes.data, real.ctypes.data, _LONGEST_PATH)
    for number in range(len(offsets) - 1):
        root, same = roots[offsets[number] : offsets[number + 1]], 0
        while same < min(len(root), length) and root[same] == real[same]:
            same += 1
        if same == len(root):
            return True
    return False


@lean
def _has_version(descriptor: int, size: int, modified: int, status: Array) -> bool:
    """And is a regular file. The word after a `struct statx` serves as the empty path."""
    status[32], result = 0, status.ctypes.data
    if _statx(descriptor, status[32:].ctypes.data, _EMPTY_PATH, _TYPE_TIME_AND_SIZE, result):
        return False
    return bool(
        _part_of(status, 0, 4) & _TYPE_TIME_AND_SIZE == _TYPE_TIME_AND_SIZE
        and _part_of(status, 28, 2) & 0xF000 == _REGULAR
        and status[5] == size
        and status[14] * 1_000_000_000 + _part_of(status, 120, 4) == modified
    )


@inlined
def _part_of(words: Array, at: int, size: int) -> int:
    """The unsigned number of `size` bytes at byte `at`. A view would take long to compile."""
    before = at % 8 if _IS_LITTLE_ENDIAN else 8 - size - at % 8
    return signed(words[at // 8]) >> 8 * before & (1 << 8 * size) - 1
