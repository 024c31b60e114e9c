"""What a queue is to do for part of a batch: a layout of memory, tables, and launches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.fields import Array, offsets_of

BLOCK = 128
# CUDA's limit on a grid's rows.
MOST_IMAGES = 65535
_MOST_BLOCKS = 1 << 16
_ALIGNMENT = 16


class Launch(NamedTuple):
    kernel: str
    # Blocks for each image, and images.
    grid: tuple[int, int]
    table: int


class Program:
    """Memory has an origin. What the host sends lies after it, and the kernels' scratch before it.

    So offsets are final when they are given out, before any memory is taken.
    """

    def __init__(self) -> None:
        self.sent_bytes = self.scratch_bytes = 0
        self.launches: list[Launch] = []
        self._tables: list[tuple[int, Array]] = []

    def scratch(self, sizes: Array) -> Array:
        """The offset of room for each size."""
        offsets = self._one_after_another(sizes)
        self.scratch_bytes += int(offsets[-1])
        return offsets[:-1] - self.scratch_bytes

    def sent(self, sizes: Array) -> Array:
        """As `scratch`, for what the caller will put in the staging buffer."""
        offsets = self._one_after_another(sizes) + self.sent_bytes
        self.sent_bytes = int(offsets[-1])
        return offsets[:-1]

    def table(self, array: Array) -> int:
        """Its offset. It is sent as it is when `stage` is called."""
        offset = int(self.sent(np.array([array.nbytes]))[0])
        self._tables.append((offset, array))
        return offset

    def launch(self, kernel: str, table: int, items: Array, per_thread: int = 1) -> None:
        """`items` has each image's count of what the kernel's threads share."""
        if len(items):
            wanted = -(-int(items.max()) // (BLOCK * per_thread))
            blocks = max(1, min(wanted, _MOST_BLOCKS // len(items)))
            self.launches.append(Launch(kernel, (blocks, len(items)), table))

    def stage(self, staging: Array) -> None:
        for offset, array in self._tables:
            staging[offset : offset + array.nbytes] = array.ravel().view(np.uint8)

    def _one_after_another(self, sizes: Array) -> Array:
        return offsets_of(sizes + -sizes % _ALIGNMENT)
