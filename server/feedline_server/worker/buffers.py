"""A stream's outgoing buffers, within its share of the worker's byte budget."""

from __future__ import annotations

import contextlib
import itertools
import logging
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from feedline.fields import Array
from feedline.wire import local
from feedline_server.kernels.backend import Transient

_log = logging.getLogger(__name__)
_IDLE_SECONDS = 10.0


@dataclass(eq=False)
class Buffer:
    memory: Array
    # 0 for private memory.
    segment: int = 0
    # Until it has been sent to the client.
    descriptor: int | None = None
    freed_at: float = 0.0


class SharedBuffers:
    """Never waits: a step that the trainer needs must not queue behind later ones.

    Past the stream's share, a batch gets private memory and travels as bytes. The stream's credit
    bounds how many such there are. They are used again, in place of shared ones, as fresh pages
    and a GPU's pinning cost several times the sending. No buffer ever serves a second stream.
    """

    def __init__(self, share: Callable[[], int]) -> None:
        self._share = share
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._free: list[Buffer] = []
        self._lent: dict[int, Buffer] = {}
        self._dropped: list[int] = []
        self._is_closed = False
        self.bytes = self._private_bytes = 0

    def take(self, size: int, shared: bool) -> Buffer:
        # Ragged batches vary in size. Rounding up lets a buffer serve the next ones too.
        unit = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
        rounded, share = max(unit, size + -size % unit), self._share()
        with self._lock:
            has_room = shared and self.bytes + rounded <= share
            fits = [e for e in self._free if size <= len(e.memory) and (e.segment or not has_room)]
            if best := min(
                fits, key=lambda each: (not each.segment, len(each.memory)), default=None
            ):
                self._free.remove(best)
                return best
            if self._free:
                self._discard(self._free.pop(0))
            shared = shared and self.bytes + rounded <= share
            self.bytes += rounded
        if shared:
            try:
                descriptor, mapping = local.create_segment(rounded)
                return Buffer(np.frombuffer(mapping, np.uint8), next(self._numbers), descriptor)
            except OSError as error:
                _log.warning("no shared memory for a batch, which goes as bytes: %s", error)
        with self._lock:
            self._private_bytes += rounded
        # Whole pages of its own, so that a GPU backend can pin it.
        mapping = (Transient if rounded > share else mmap.mmap)(-1, rounded, mmap.MAP_PRIVATE)
        if rounded > share:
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

    def put_back(self, buffer: Buffer) -> None:
        buffer.freed_at = time.monotonic()
        with self._lock:
            if self._is_closed or self._is_surplus(buffer):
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
            for buffer in sorted(self._free, key=lambda each: not each.segment):
                if self._is_surplus(buffer):
                    self._free.remove(buffer)
                    self._discard(buffer)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._free:
                self._discard(self._free.pop())
            self._lent.clear()

    def _is_surplus(self, buffer: Buffer) -> bool:
        """Over the share, segments go first, since the trainer can keep those from the worker."""
        if self.bytes <= (share := self._share()):
            return False
        is_idle = time.monotonic() - buffer.freed_at > _IDLE_SECONDS
        return bool(buffer.segment) or self._private_bytes > share or is_idle

    def _discard(self, buffer: Buffer) -> None:
        self.bytes -= len(buffer.memory)
        self._private_bytes -= 0 if buffer.segment else len(buffer.memory)
        if buffer.descriptor is not None:
            os.close(buffer.descriptor)
        elif buffer.segment:
            self._dropped.append(buffer.segment)
