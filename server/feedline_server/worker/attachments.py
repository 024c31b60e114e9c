"""The long lists of ids that travel beside pipelines. They are kept in memory only."""

from __future__ import annotations

import hashlib
import threading
import time
import weakref
from collections.abc import Iterable

import numpy as np

from feedline.errors import LimitError, SpecError, UnavailableError
from feedline.fields import Array
from feedline.spec.arguments import check_digest
from feedline.spec.parts import attachments_in
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range

_KEPT_SECONDS = 60.0
# What each counts as at least, so that their number has a bound too.
_LEAST_BYTES = 16 << 10


class Attachments:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Each lasts as long as a reader holds it, and for a while after a client last named it.
        self._whole: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        self._recent: dict[str, tuple[Array, float]] = {}
        # Those that are still arriving count too.
        self._all: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def receive(self, requests: Iterable[pb.AttachRequest]) -> pb.Lacking:
        lacking: dict[str, None] = {}
        digest, ids, filled = "", np.empty(0, "<i8"), 0
        for request in requests:
            check_digest(named := request.attachment.digest)
            if not request.data:
                check_range("the number of attachments", len(lacking), 0, limits.SPEC_BYTES // 64)
                lacking |= {} if self._touch(named) is not None else {named: None}
                continue
            if named != digest:
                digest, ids, filled = named, self._room_for(request.attachment.size), 0
            if (end := filled + len(request.data)) > ids.nbytes:
                raise SpecError("an attachment is longer than its stated size")
            ids.view(np.uint8)[filled:end], filled = np.frombuffer(request.data, np.uint8), end
            if filled == ids.nbytes:
                if hashlib.sha256(ids.data).hexdigest() != digest:
                    raise SpecError("an attachment does not match its digest")
                with self._lock:
                    self._recent[digest] = self._whole.setdefault(digest, ids), time.monotonic()
        return pb.Lacking(digests=lacking)

    def of(self, source: pipeline_pb2.Source) -> dict[str, Array]:
        found = {}
        for each in attachments_in(source):
            if (ids := self._touch(each.digest)) is None:
                raise UnavailableError("it has not been sent the ids to select, through Attach")
            found[each.digest] = ids
        return found

    def expire(self) -> None:
        since = time.monotonic() - _KEPT_SECONDS
        with self._lock:
            self._recent = {key: each for key, each in self._recent.items() if each[1] > since}

    def _touch(self, digest: str) -> Array | None:
        with self._lock:
            if (ids := self._whole.get(digest)) is not None:
                self._recent[digest] = ids, time.monotonic()
            return ids

    def _room_for(self, size: int) -> Array:
        check_range("an attachment's size", size, 8, limits.ATTACHED_BYTES)
        with self._lock:
            held = sum(max(each.nbytes, _LEAST_BYTES) for each in self._all.values())
            if held + size > limits.ATTACHED_BYTES_PER_WORKER:
                raise LimitError(
                    f"a worker holds {limits.ATTACHED_BYTES_PER_WORKER // 8} selected ids for all "
                    "its jobs; add workers, or use take, split or filter, which need no list"
                )
            ids = np.empty(size // 8, "<i8")
            self._all[id(ids)] = ids
            return ids
