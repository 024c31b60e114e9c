"""Tunes glibc's allocator and the kernel's scheduler for a process that makes batches."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import threading
import time

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
# By all the arenas together, and by each at least.
_KEPT_BYTES, _LEAST_KEPT_BYTES = 64 << 20, 8 << 20
_KEPT_OF_BATCHES, _LARGEST_FROM_HEAP = 512 << 20, 32 << 20
# Freeing this much has an arena look at how much it keeps.
_NOTICED_BYTES = 128 << 10
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory(threads: int) -> None:
    """Otherwise it goes back to the system, and fresh pages triple the cost of each read.

    Call it before any thread starts.
    """
    if _IS_GLIBC:
        # A block that fits in what an arena keeps comes from there, as a zoomed-out image does.
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _share_of(threads) * 3 // 4)
        # Two threads that tokenize in one arena run at a third of their speed.
        ctypes.CDLL(None).mallopt(_ARENA_MAX, threads + 1)
        _keep(_share_of(threads))


def keep_batches(size: int = _KEPT_OF_BATCHES) -> None:
    """For a process that frees a whole batch's samples at once, and then makes as many again."""
    if _IS_GLIBC:
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, size)


@functools.cache
def keep_frames() -> None:
    """For one that makes a decoder for each clip, and so frees all its frames at once."""
    keep_batches(_KEPT_BYTES)


def return_freed_memory(threads: int) -> None:
    """malloc_trim shrinks only the first arena. The others shrink when a thread frees in them."""

    def visit() -> None:
        bytearray(_NOTICED_BYTES)
        together.wait()  # A thread that ended would hand its arena to the next.

    if not _IS_GLIBC:
        return
    _keep(0)
    together = threading.Barrier(count := 2 * (threads + 1) + 1)
    for _ in range(count - 1):
        threading.Thread(target=visit, name="trim", daemon=True).start()
    together.wait()
    ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
    _keep(_share_of(threads))


def _share_of(threads: int) -> int:
    return max(_KEPT_BYTES // (threads + 1), _LEAST_KEPT_BYTES)


def _keep(size: int) -> None:
    ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, size)
    ctypes.CDLL(None).mallopt(_TOP_PAD, size // 4)


# Keeps the kernel from taking the core of a thread that holds the GIL, which stops all the rest.
# With more threads than cores, it does so when that thread wakes another, or asks for its CPU time.

# A call through CDLL lets go of the GIL.
_clock_gettime = ctypes.CDLL(None).clock_gettime
_Time = ctypes.c_long * 2


def wake_without_preempting() -> None:
    """For this thread, and the threads and processes that it starts. Their priority is the same."""
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and not in any sandbox.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def thread_time() -> float:
    """As `time.thread_time`."""
    _clock_gettime(time.CLOCK_THREAD_CPUTIME_ID, now := _Time())
    seconds: float = now[0] + 1e-9 * now[1]
    return seconds
