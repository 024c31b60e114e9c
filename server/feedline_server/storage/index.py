"""What a host has worked out about a data set, in files that each of its processes maps.

They are only a cache. One that is stale, damaged or of another format is made again.

The file is a line of JSON, then the arrays that it describes, each at a multiple of 64 bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import glob
import json
import logging
import mmap
import os
import secrets
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from feedline.fields import Array
from feedline.wire.channel import host_name
from feedline_server.digest import digest
from feedline_server.storage.filesystem import cache_folder, is_on_network
from feedline_server.system.activity import Activity, once_on_host
from feedline_server.system.refusing import is_guessing

# A mapping takes whole pages.
_SMALLEST_MAPPED = 64 << 10
# The same once half the mappings that the kernel allows are taken, as threads and malloc need some.
_SMALLEST_MAPPED_WHEN_SCARCE = 64 << 20
_LINUX_DEFAULT_LIMIT = 65_530
_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def contents_of(descriptor: int, may_map: bool = True) -> memoryview:
    """Read-only. A large file's pages are shared with every process that maps it."""
    size = os.fstat(descriptor).st_size
    is_scarce = len(_mappings) >= _most_mappings() // 2
    if not may_map or size < (_SMALLEST_MAPPED_WHEN_SCARCE if is_scarce else _SMALLEST_MAPPED):
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(0)
            return memoryview(file.read())
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _mappings.add(holder := _Mapping(address, size))
    weakref.finalize(holder, _libc.munmap, address, size).atexit = False
    return np.asarray(holder).data


@functools.cache
def _most_mappings() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return _LINUX_DEFAULT_LIMIT


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        self.__array_interface__ = interface


FORMAT_VERSION = 1
_ALIGNMENT = 64
_log = logging.getLogger(__name__)

# Arrays, and values that JSON can hold.
Index = dict[str, Any]


def cached(
    identity: object, state: object, build: Callable[[], Index], activity: Activity
) -> Index:
    """One file for each identity, which a new state replaces."""
    if (index := _find(identity, state, warn=False)) is not None:
        return index
    path = _path_of(identity)
    with once_on_host(cache_folder() / f"{_name_of(identity)}.lock", activity):
        if (index := _find(identity, state)) is not None:
            return index
        index = build()
        if is_guessing():
            return index
        try:
            save(path, state, index)
        except OSError as error:
            _log.warning(
                "cannot keep an index (%s); set FEEDLINE_INDEX_DIR to a folder with room", error
            )
            return index
        return _if_current(path, state) or index


def discard(identity: object) -> None:
    with contextlib.suppress(OSError):
        _path_of(identity).unlink()


def _name_of(identity: object) -> str:
    return digest(json.dumps([FORMAT_VERSION, identity]).encode())


def _path_of(identity: object) -> Path:
    """Over a network, replacing a file would crash another host that has it mapped.

    So there each host writes a file of its own, which the others use if they have the same state.
    """
    host = f".{digest(os.fsencode(host_name()))[:8]}" if is_on_network(cache_folder()) else ""
    return cache_folder() / f"{_name_of(identity)}{host}.index"


def _find(identity: object, state: object, warn: bool = True) -> Index | None:
    if (index := _if_current(_path_of(identity), state, warn)) is not None:
        return index
    if is_on_network(cache_folder()):
        for path in glob.glob(f"{glob.escape(str(cache_folder()))}/{_name_of(identity)}.*.index"):
            with contextlib.suppress(OSError, ValueError):
                # The state first, since the checksum takes a read of the whole file.
                if load(Path(path), verify=False)[0] == state:
                    return _if_current(Path(path), state, warn=False)
    return None


def save(path: Path, state: object, index: Index) -> None:
    arrays = {name: each for name, each in index.items() if isinstance(each, np.ndarray)}
    header = {
        "version": FORMAT_VERSION,
        "state": state,
        "values": {name: value for name, value in index.items() if name not in arrays},
        "arrays": {name: [array.dtype.str, array.shape] for name, array in arrays.items()},
    }
    checksum, partial = 0, path.with_suffix(f".{secrets.token_hex(8)}.partial")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with open(partial, "xb") as file:
            line = memoryview(json.dumps(header).encode() + b"\n")
            for part in (line, *map(bytes_of, arrays.values())):
                for data in (part, memoryview(bytes(-len(part) % _ALIGNMENT))):
                    file.write(data)
                    checksum = isal_zlib.crc32(data, checksum)
            file.write(checksum.to_bytes(4, "little"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


def load(path: Path, verify: bool = True, may_map: bool = True) -> tuple[Any, Index]:
    """The state and the index. ValueError means that the file is damaged, or of another format."""
    with open(path, "rb") as file:
        line, mapping = file.readline(), contents_of(file.fileno(), may_map)
    try:
        header = json.loads(line)
        if header["version"] != FORMAT_VERSION:
            raise ValueError("it has another format")
        if verify and isal_zlib.crc32(mapping[:-4]).to_bytes(4, "little") != mapping[-4:]:
            raise ValueError("its checksum is wrong")
        index, end = dict(header["values"]), len(line)
        for name, (dtype, shape) in header["arrays"].items():
            start = end + -end % _ALIGNMENT
            index[name] = np.ndarray(shape, dtype, mapping, start)
            end = start + index[name].nbytes
        return header["state"], index
    except (KeyError, TypeError, SyntaxError, UnicodeDecodeError):
        raise ValueError("it is cut short, or its header is wrong") from None


def _if_current(path: Path, state: object, warn: bool = True) -> Index | None:
    try:
        found, index = load(path)
    except OSError:
        return None
    except ValueError as error:
        if warn:
            _log.warning("the index %s is damaged (%s), and is built again", path, error)
        return None
    if found != state:
        return None
    note_use(path)
    return index


def note_use(path: str | Path) -> None:
    """A full folder loses first what was used longest ago."""
    with contextlib.suppress(OSError):
        os.utime(path)
