"""Keeps the kernel from taking the core of a thread that holds the GIL, which stops all the rest.

With more threads than cores, it does so when that thread wakes another, or asks for its CPU time.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import time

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
