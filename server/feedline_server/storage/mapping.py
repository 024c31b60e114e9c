"""Maps files with no descriptor left open. Python's own mmap keeps one for each mapping."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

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


def contents_of(descriptor: int) -> memoryview:
    """Read-only. A large file's pages are shared with every process that maps it."""
    size = os.fstat(descriptor).st_size
    is_scarce = len(_mappings) >= _most_mappings() // 2
    if size < (_SMALLEST_MAPPED_WHEN_SCARCE if is_scarce else _SMALLEST_MAPPED):
        return memoryview(os.pread(descriptor, size, 0))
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
