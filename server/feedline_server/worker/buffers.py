"""A stream's outgoing buffers, within its share of the worker's byte budget."""

from __future__ import annotations

import contextlib
import itertools
import logging
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from feedline.fields import Array
from feedline.wire import local

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Buffer:
    memory: Array
    # 0 for private memory.
    segment: int = 0
    # Until it has been sent to the client.
    descriptor: int | None = None


class SharedBuffers:
    """Never waits: a step that the trainer needs must not queue behind later ones.

    Past the stream's share, a batch gets private memory and travels as bytes. The stream's credit
    bounds how many such there are. No buffer ever serves a second stream.
    """

    def __init__(self, share: Callable[[], int]) -> None:
        self._share = share
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._free: list[Buffer] = []
        self._lent: dict[int, Buffer] = {}
        self._dropped: list[int] = []
        self._is_closed = False
        self.bytes = 0

    def take(self, size: int, shared: bool) -> Buffer:
        with self._lock:
            fits = [each for each in self._free if size <= len(each.memory)]
            if best := min(
                fits, key=lambda each: (not each.segment, len(each.memory)), default=None
            ):
                self._free.remove(best)
                return best
            # Ragged batches vary in size. Rounding up lets a buffer serve the next ones too.
            unit = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
            size = max(unit, size + -size % unit)
            if self._free:
                self._discard(self._free.pop(0))
            shared = shared and self.bytes + size <= self._share()
            self.bytes += size
        if shared:
            try:
                descriptor, mapping = local.create_segment(size)
                return Buffer(np.frombuffer(mapping, np.uint8), next(self._numbers), descriptor)
            except OSError as error:
                _log.warning("no shared memory for a batch, which goes as bytes: %s", error)
        # Whole pages of its own, so that a GPU backend can pin it.
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if size > self._share():
            # Masks leave most pages unwritten, and those take no memory unless they are huge.
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_NOHUGEPAGE)
        return Buffer(np.frombuffer(mapping, np.uint8))

    def lend(self, buffer: Buffer) -> int | None:
        """Marks a segment as the client's. Once, returns a descriptor to send and close."""
        with self._lock:
            self._lent[buffer.segment] = buffer
            descriptor, buffer.descriptor = buffer.descriptor, None
            return descriptor

    def put_back(self, buffer: Buffer, wants_shared: bool = False) -> None:
        with self._lock:
            if (
                self._is_closed
                or self.bytes > self._share()
                or (wants_shared and not buffer.segment)
            ):
                self._discard(buffer)
            else:
                self._free.append(buffer)

    def take_back(self, released: Iterable[int], retired: Iterable[int]) -> None:
        for segment in retired:
            with self._lock:
                if buffer := self._lent.pop(segment, None):
                    self._discard(buffer)
        for segment in released:
            if buffer := self._lent.pop(segment, None):
                self.put_back(buffer)

    def take_dropped(self) -> list[int]:
        with self._lock:
            dropped, self._dropped = self._dropped, []
            return dropped

    def trim(self) -> None:
        with self._lock:
            while self._free and self.bytes > self._share():
                self._discard(self._free.pop())

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._free:
                self._discard(self._free.pop())
            self._lent.clear()

    def _discard(self, buffer: Buffer) -> None:
        self.bytes -= len(buffer.memory)
        if buffer.descriptor is not None:
            os.close(buffer.descriptor)
        elif buffer.segment:
            self._dropped.append(buffer.segment)
