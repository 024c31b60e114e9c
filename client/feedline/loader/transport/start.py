"""Tells the coordinator where a rank of a named job began, to be compared with the other ranks."""

from __future__ import annotations

import hashlib

from feedline.loader.cursor import Cursor
from feedline.loader.transport.membership import Membership
from feedline.v1.coordinator_pb2 import Place, Start

# Jumps after this many batches are the program's own affair.
_WATCHED_BATCHES = 32


class StartCheck:
    """The batches before an early jump were a peek, and the rank begins where it has jumped to."""

    def __init__(self, membership: Membership, has_peers: bool) -> None:
        self._membership = membership
        self._left_to_watch = _WATCHED_BATCHES if has_peers else 0
        self._start = Start()
        self._earlier: list[Start] = []
        self._next: Cursor | None = None
        self._taken = 0

    def before(self, cursor: Cursor) -> None:
        if not self._left_to_watch:
            return
        if cursor != self._next:
            if self._taken > 1:
                self._start.batches = self._taken
                self._start.ClearField("earlier")
                self._earlier.append(self._start)
            order = hashlib.sha256(repr(cursor.current.order).encode()).hexdigest()[:16]
            place = Place(epoch=cursor.epoch, position=cursor.position, step=cursor.step)
            self._start, self._taken = Start(place=place, order=order, earlier=self._earlier), 0
        self._start.batches = self._taken + 1
        # At batches 1, 2, 4 and so on, since each report is compared with every other rank's.
        if self._start.batches.bit_count() == 1:
            self._membership.check_start(self._start)

    def after(self, following: Cursor) -> None:
        self._next, self._taken = following, self._taken + 1
        self._left_to_watch = max(0, self._left_to_watch - 1)
