"""The data sets that a worker has open, shared by the streams that read them."""

from __future__ import annotations

import collections
import threading
import time
import weakref
from dataclasses import dataclass, field

from feedline.errors import DataChangedError
from feedline.v1 import pipeline_pb2
from feedline_server.batching.recipe import open_source
from feedline_server.readers.base import Reader
from feedline_server.readers.storage import Storage
from feedline_server.usercode.runner import Runner

# How many stay open with no stream, as between a trainer's Describe and its Read.
_KEPT = 8


@dataclass(eq=False)
class _Entry:
    opening: threading.Lock = field(default_factory=threading.Lock)
    reader: Reader | None = None
    began: float = 0.0


class Library:
    def __init__(self, storage: Storage, runner: Runner) -> None:
        self._runner = runner
        self._storage = storage
        self._lock = threading.Lock()
        self._entries: weakref.WeakValueDictionary[bytes, _Entry] = weakref.WeakValueDictionary()
        self._recent: collections.deque[_Entry] = collections.deque(maxlen=_KEPT)

    def as_it_is_now(self, source: pipeline_pb2.Source) -> Reader:
        """Ranks that ask together share one scan, but never one that began before they asked."""
        return self._open(source, not_before=time.monotonic())

    def as_it_was(self, source: pipeline_pb2.Source, fingerprint: str, stamp: str) -> Reader:
        def matches(reader: Reader) -> bool:
            return reader.fingerprint == fingerprint and stamp in ("", reader.stamp)

        asked = time.monotonic()
        reader = self._open(source, not_before=0.0 if stamp else asked)
        if not matches(reader) and not matches(reader := self._open(source, not_before=asked)):
            raise DataChangedError(
                f"the data set that holds {reader.name(0)} is not the one that the job began "
                "with: files have changed, or this worker has another copy. Restore it, or start "
                "a new Loader on the new data"
            )
        return reader

    def _open(self, source: pipeline_pb2.Source, not_before: float) -> Reader:
        with self._lock:
            entry = self._entries.setdefault(source.SerializeToString(deterministic=True), _Entry())
            if entry in self._recent:
                self._recent.remove(entry)
            self._recent.append(entry)
        with entry.opening:
            if entry.reader is None or entry.began < not_before:
                entry.reader, entry.began = None, time.monotonic()
                entry.reader = open_source(source, self._storage, self._runner)
            return entry.reader
