"""How a worker's memory is divided, and the part for the files and pixels of batches in work."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from feedline_server.system.context import POLL_SECONDS, CancelledError


class Budgets(NamedTuple):
    """Together they are `--buffer-bytes`, and half of the 1 GiB that the stated bound adds."""

    outgoing: int
    in_hand: int
    scratch: int

    @classmethod
    def of(cls, buffer_bytes: int) -> Budgets:
        eighth = buffer_bytes // 8
        return cls(buffer_bytes - 2 * eighth, (320 << 20) + eighth, (192 << 20) + eighth)


class MemoryInHand:
    """A job may have as much as is left free. So jobs that hang with their part never take it all.

    A job waits only for its own earlier batches. With nothing in hand, it always gets the least.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._held: collections.Counter[Hashable] = collections.Counter()
        self._waiting: list[tuple[Hashable, int]] = []
        self.bytes = 0

    @contextlib.contextmanager
    def lease(
        self, job: Hashable, turn: int, wanted: int, least: int, cancelled: threading.Event
    ) -> Iterator[int]:
        with self._changed:
            self._waiting.append((job, turn))
            try:
                while (granted := self._offer(job, turn, wanted, least)) is None:
                    self._changed.wait(POLL_SECONDS)
                    if cancelled.is_set():
                        raise CancelledError
                self._count(job, granted)
            finally:
                self._waiting.remove((job, turn))
                self._changed.notify_all()
        try:
            yield granted
        finally:
            with self._changed:
                self._count(job, -granted)
                self._changed.notify_all()

    def _offer(self, job: Hashable, turn: int, wanted: int, least: int) -> int | None:
        if any(other == job and earlier < turn for other, earlier in self._waiting):
            return None
        allowed = (self._capacity - self.bytes - self._held[job]) // 2
        if self._held[job] and wanted > allowed:
            return None
        return max(least, min(wanted, allowed))

    def _count(self, job: Hashable, change: int) -> None:
        self.bytes += change
        self._held[job] += change
        if not self._held[job]:
            del self._held[job]
