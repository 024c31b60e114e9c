"""Tells the coordinator where a rank of a named job began, to be compared with the other ranks."""

from __future__ import annotations

import hashlib

from feedline.loader.cursor import Cursor
from feedline.loader.membership import Membership
from feedline.v1.coordinator_pb2 import Place, Start

_REPORTED_BATCHES = 3


class StartCheck:
    """One batch and then a jump was only a peek, and the rank begins where it has jumped to."""

    def __init__(self, membership: Membership, has_peers: bool) -> None:
        self._membership = membership
        self._is_done = not has_peers
        self._start = Start()
        self._next: Cursor | None = None
        self._taken = 0

    def before(self, cursor: Cursor) -> None:
        if self._is_done:
            return
        if cursor != self._next:
            if self._taken > 1:
                self._is_done = True
                return
            order = hashlib.sha256(repr(cursor.current.order).encode()).hexdigest()[:16]
            place = Place(epoch=cursor.epoch, position=cursor.position, step=cursor.step)
            self._start, self._taken = Start(place=place, order=order), 0
        self._start.batches = self._taken + 1
        self._membership.check_start(self._start)

    def after(self, following: Cursor) -> None:
        self._next, self._taken = following, self._taken + 1
        self._is_done |= self._taken >= _REPORTED_BATCHES
