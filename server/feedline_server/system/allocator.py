"""Tunes glibc's allocator for a process that reads and frees a batch's files again and again."""

from __future__ import annotations

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8


def keep_freed_memory() -> None:
    """Otherwise it goes back to the system, and fresh pages triple the cost of each read.

    Call it before any thread starts.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 4 << 20)
    mallopt(_TRIM_THRESHOLD, 64 << 20)
    mallopt(_TOP_PAD, 16 << 20)
    # Each arena may keep that much, and malloc_trim gives back the top of only the first.
    mallopt(_ARENA_MAX, 1)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
