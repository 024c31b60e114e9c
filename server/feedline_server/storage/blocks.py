"""Large blocks of memory that one batch after another uses."""

from __future__ import annotations

import collections
import contextlib
import weakref

import numpy as np
from numpy.typing import DTypeLike

from feedline.fields import Array

# Blocks are used again, up to this much in all, as fresh pages would triple the cost of a read.
KEPT_BYTES = 128 << 20
_SMALLEST_KEPT = 1 << 20
_kept: collections.deque[Array] = collections.deque()


def reused(count: int, dtype: DTypeLike) -> Array:
    """As `np.empty`, for a large array that each batch needs."""
    return _block(count * np.dtype(dtype).itemsize).view(dtype)


def drop_kept() -> None:
    _kept.clear()


def _block(size: int) -> Array:
    if size < _SMALLEST_KEPT:
        return np.empty(size, np.uint8)
    memory = _take_kept(size)
    # Through a memoryview, so that views refer to this block and not to `memory`.
    block = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(block, _keep, memory).atexit = False
    return block


def _take_kept(size: int) -> Array:
    """Never one that is much too large, as the caller's budget counts only `size`."""
    for _ in range(len(_kept)):
        with contextlib.suppress(IndexError):
            if size <= len(memory := _kept.pop()) <= size + size // 2:
                return memory
            _kept.appendleft(memory)
    return np.empty(size + size // 4, np.uint8)


def _keep(memory: Array) -> None:
    """It takes no lock, as the garbage collector may call it anywhere."""
    _kept.append(memory)
    with contextlib.suppress(IndexError):
        while sum(map(len, _kept.copy())) > KEPT_BYTES:
            _kept.popleft()
