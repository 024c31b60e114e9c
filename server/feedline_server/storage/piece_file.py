"""The format of a piece of an index. It holds numbers and JSON, and never a pickle.

"FEEDLINE", and as little-endian uint32 the version, the header's length and its checksum
the header, in JSON
from the next multiple of 64, the data: each array, at a multiple of 64
a uint32 checksum for each page of the data, so that any range can be verified
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from feedline.fields import Array
from feedline_server.storage.index import Index, bytes_of

VERSION = 1
PAGE = 4096
_START, _MAGIC = struct.Struct("<8sIII"), b"FEEDLINE"
_ALIGNMENT = 64


class DamagedError(ValueError):
    pass


class Header(NamedTuple):
    name: str
    values: dict[str, Any]
    # Each array's dtype, shape, and offset in the data.
    arrays: dict[str, list[Any]]
    # Of the data: its length, its hash, and where it begins in the file.
    size: int
    digest: str
    start: int

    @property
    def file_size(self) -> int:
        return self.start + self.size + 4 * math.ceil(self.size / PAGE)

    def arrays_in(self, data: memoryview) -> Index:
        found = {}
        for key, (dtype, shape, offset) in self.arrays.items():
            if np.dtype(dtype).hasobject:
                raise DamagedError("it holds objects")
            found[key] = np.ndarray(shape, dtype, data, offset)
        return found

    def checksums(self, data: memoryview, first_page: int) -> Array:
        """Seeded, so that a sound page in the wrong place, or of another piece, is wrong too."""
        return _checksums(data, int(self.digest[:15], 16) + first_page)


def _checksums(data: memoryview, seed: int) -> Array:
    pages = enumerate(range(0, len(data), PAGE), seed)
    sums = [xxhash.xxh3_64_intdigest(data[at : at + PAGE], own) for own, at in pages]
    return np.array(sums, np.uint64).astype("<u4")


def encoded(name: str, index: Index) -> tuple[Header, list[Any]]:
    """Also gives the file's bytes, in parts that are not copied."""
    arrays, parts, size, hashed = {}, [], 0, xxhash.xxh3_128()
    for key, array in index.items():
        if isinstance(array, np.ndarray):
            arrays[key] = [array.dtype.str, list(array.shape), size]
            parts += [bytes_of(array), memoryview(bytes(-array.nbytes % _ALIGNMENT))]
            size += array.nbytes + len(parts[-1])
    for part in parts:
        hashed.update(part)
    values = {key: value for key, value in index.items() if key not in arrays}
    text = json.dumps([name, values, arrays, size, hashed.hexdigest()]).encode()
    head = _START.pack(_MAGIC, VERSION, len(text), xxhash.xxh32_intdigest(text)) + text
    header = header_in(head := head + bytes(-len(head) % _ALIGNMENT))
    sums, page = [], 0
    for run in _in_pages(parts):
        sums.append(header.checksums(run, page))
        page += len(sums[-1])
    return header, [head, *parts, *sums]


def _in_pages(parts: list[memoryview]) -> Iterator[memoryview]:
    """The same bytes, in runs of whole pages and then the rest."""
    carried = b""
    for part in parts:
        taken = -len(carried) % PAGE
        carried, part = carried + part[:taken], part[taken:]
        if len(carried) % PAGE == 0:
            whole = len(part) - len(part) % PAGE
            yield from (memoryview(carried), part[:whole])
            carried = bytes(part[whole:])
    yield memoryview(carried)


def header_length(head: bytes) -> int:
    if len(head) < _START.size or _START.unpack_from(head)[:2] != (_MAGIC, VERSION):
        raise DamagedError("it is cut short, or is of another format")
    length: int = _START.size + _START.unpack_from(head)[2]
    return length


def header_in(head: bytes) -> Header:
    end = header_length(head)
    if xxhash.xxh32_intdigest(text := head[_START.size : end]) != _START.unpack_from(head)[3]:
        raise DamagedError("its header is cut short or wrong")
    return Header._make([*json.loads(text), end + -end % _ALIGNMENT])


def whole(header: Header, file: memoryview) -> Index:
    data = file[header.start : header.start + header.size]
    if xxhash.xxh3_128_hexdigest(data) != header.digest:
        raise DamagedError("its checksum is wrong")
    return header.arrays_in(data)
