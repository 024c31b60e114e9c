"""The data sets that a worker has open. Each stays open for as long as something uses it."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from feedline.errors import DataChangedError, DataError, UnavailableError
from feedline.fields import Array
from feedline.v1 import activity_pb2, pipeline_pb2, worker_pb2
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Caller
from feedline.wire import limits, status
from feedline_server.engine.opening import open_reader
from feedline_server.sources.base import Reader, for_job
from feedline_server.storage.filesystem import cache_folder
from feedline_server.storage.storage import LongBuildError, Storage
from feedline_server.system.activity import Activity
from feedline_server.system.child_process import ChildProcess
from feedline_server.system.context import Context, on_own_thread
from feedline_server.worker.attachments import Attachments
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.tenants import Tenant

_SILENT_SECONDS = 0.5


class IndexerSettings(NamedTuple):
    """What the child needs of the worker's settings."""

    data_roots: tuple[str, ...]
    log_level: str
    log_format: str
    disk_cache_bytes: int


def build(
    source: pipeline_pb2.Source,
    attached: dict[str, Array],
    access: IndexerSettings,
    activity: Activity,
) -> dict[str, int]:
    """Raises what opening the source raises. Gives the counts of its traffic."""
    child = ChildProcess(
        "feedline_server.process.indexer", (source.SerializeToString(), attached, access)
    )
    try:
        with contextlib.suppress(EOFError, OSError, psutil.Error):
            keeper, cpu_seconds = psutil.Process(child.pid), 0.0
            while True:
                while not child.connection.poll(_SILENT_SECONDS):
                    # It is silent while it starts, and while one call of a parser holds the GIL.
                    before, cpu_seconds = cpu_seconds, _cpu_seconds_under(keeper)
                    if cpu_seconds > before:
                        activity.advance()
                kind, body = child.connection.recv()
                if kind == "done":
                    return dict(body)
                if kind == "error":
                    raise status.from_message(worker_pb2.Error.FromString(body))
                activity.mirror(activity_pb2.Activity.FromString(body))
    finally:
        activity.mirror(None)
        how = child.close()
    raise DataError(
        f"the process that indexes this data set ended ({how}); if it ran out of memory, run "
        "`feedline index` where there is more, with the worker's FEEDLINE_INDEX_DIR"
    )


def _cpu_seconds_under(keeper: psutil.Process) -> float:
    """0 once they have ended, as the child's last message may still be unread."""
    with contextlib.suppress(psutil.Error):
        return sum(sum(each.cpu_times()[:2]) for each in (keeper, *keeper.children()))
    return 0.0


# Indexing more than this would take longer than starting a process for it.
_INDEXED_IN_PLACE_BYTES = 4 << 20


@dataclass(eq=False)
class _PendingOpen:
    began: float = field(default_factory=time.monotonic)
    activity: Activity = field(default_factory=lambda: Activity("opening the data set"))
    future: Future[Reader] = field(init=False)


class ReaderCache:
    """An opening has its own thread, and goes on if its callers leave, so a retry can join it."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.storage = Storage(settings.data_roots, settings.disk_cache_bytes)
        self.attachments = Attachments()
        self._access = IndexerSettings(
            settings.data_roots, settings.log_level, settings.log_format, settings.disk_cache_bytes
        )
        self._lock = threading.Lock()
        self._openings: dict[bytes, _PendingOpen] = {}
        # The latest of each source.
        self._readers: weakref.WeakValueDictionary[bytes, Reader] = weakref.WeakValueDictionary()
        self._indexers = threading.Semaphore(limits.INDEXERS)

    def latest(self, source: pb.Source) -> Reader | None:
        return self._readers.get(_key(source))

    def remember(self, source: pb.Source, reader: Reader) -> None:
        self._readers[_key(source)] = reader

    def as_it_is_now(self, source: pb.Source, caller: Caller | None, context: Context) -> Reader:
        """Ranks that ask together share one scan, but never one that began before they asked."""
        asked = time.monotonic()
        while True:
            opening = self._opening_of(source)
            try:
                reader = context.result_of(opening.future, opening.activity)
            except Exception:
                if opening.began >= asked or not opening.future.done():
                    raise
            else:
                if opening.began >= asked:
                    return reader

    def as_it_was(
        self, source: pb.Source, fingerprint: str, stamp: str, context: Context
    ) -> Reader:
        reader = self.latest(source) if stamp else None
        if reader is None or not matches(reader, fingerprint, stamp):
            check_matches(reader := self.as_it_is_now(source, None, context), fingerprint, stamp)
        return reader

    def _opening_of(self, source: pb.Source) -> _PendingOpen:
        with self._lock:
            if (opening := self._openings.get(_key(source))) is None:
                if len(self._openings) >= limits.STREAMS_PER_WORKER:
                    raise UnavailableError("it is opening as many data sets as it can")
                attached = self.attachments.of(source)
                opening = self._openings[_key(source)] = _PendingOpen()
                activity = opening.activity
                opening.future = on_own_thread(lambda: self._open(source, attached, activity))
            return opening

    def _open(self, source: pb.Source, attached: dict[str, Array], activity: Activity) -> Reader:
        activity.watch_this_thread()
        try:
            try:
                storage = self.storage.for_source(activity, _INDEXED_IN_PLACE_BYTES)
                reader = open_reader(source, storage, attached=attached)
            except LongBuildError:
                storage.objects.traffic.count(**self._index_elsewhere(source, attached, activity))
                storage.indexable_bytes = math.inf
                reader = open_reader(source, storage, attached=attached)
            storage.indexable_bytes = math.inf
            self.remember(source, reader)
            return reader
        finally:
            with self._lock:
                del self._openings[_key(source)]

    def _index_elsewhere(
        self, source: pb.Source, attached: dict[str, Array], activity: Activity
    ) -> dict[str, int]:
        if not os.access(cache_folder(), os.W_OK):  # The child would have nowhere to leave it.
            return {}
        if not self._indexers.acquire(blocking=False):
            raise UnavailableError("it is indexing as many data sets as it can")
        try:
            return build(source, attached, self._access, activity)
        finally:
            self._indexers.release()


def matches(reader: Reader, fingerprint: str, stamp: str) -> bool:
    return reader.info.fingerprint == fingerprint and stamp in ("", reader.info.stamp)


def check_matches(reader: Reader, fingerprint: str, stamp: str) -> None:
    if not matches(reader, fingerprint, stamp):
        raise DataChangedError(
            f"the data set that holds {reader.name(0)} is not the one that the job began "
            "with: files have changed, or this worker has another copy. Restore it, or start "
            "a new Loader on the new data"
        )


def _key(source: pb.Source) -> bytes:
    return source.SerializeToString(deterministic=True)


class JobReaders:
    """It offers what a ReaderCache does, for one job."""

    def __init__(self, readers: ReaderCache, tenant: Tenant) -> None:
        self._readers, self._tenant = readers, tenant

    def as_it_is_now(self, source: pb.Source, caller: Caller, context: Context) -> Reader:
        """A job's ranks share one opening. A rank that comes again wants a new one."""
        tenant = self._tenant
        with tenant.opening(context):
            is_back = tenant.sessions.get(caller.rank, caller.session) != caller.session
            reader = self._open(source, context) if is_back or not tenant.reader else tenant.reader
            tenant.sessions[caller.rank] = caller.session
            return reader

    def as_it_was(
        self, source: pb.Source, fingerprint: str, stamp: str, context: Context
    ) -> Reader:
        tenant = self._tenant
        with tenant.opening(context):
            # Jobs that start together all take the last one's opening, and so can share steps.
            latest = self._readers.latest(source) if stamp and not tenant.streams else None
            if latest is not None and matches(latest, fingerprint, stamp):
                tenant.reader = for_job(latest, tenant.runner)
                self._readers.remember(source, tenant.reader)
            if (reader := tenant.reader) is None or not matches(reader, fingerprint, stamp):
                reader = self._open(source, context)
            check_matches(reader, fingerprint, stamp)
            return reader

    def _open(self, source: pb.Source, context: Context) -> Reader:
        readers = self._readers
        reader = open_reader(
            source,
            readers.storage.for_source(Activity()),
            self._tenant.runner,
            context,
            readers.attachments.of(source),
            lambda part: readers.as_it_is_now(part, None, context),
        )
        self._tenant.reader, self._tenant.sessions = reader, {}
        self._readers.remember(source, reader)
        return reader
