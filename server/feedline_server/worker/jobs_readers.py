"""Opens a source that runs users' code, which each job does in processes of its own."""

from __future__ import annotations

from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Caller
from feedline_server.engine.opening import open_reader
from feedline_server.sources.base import Reader, for_job
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context
from feedline_server.worker.library import Library, check_matches, matches
from feedline_server.worker.tenants import Tenant


class JobsReaders:
    """It offers what a Library does, for one job."""

    def __init__(self, library: Library, tenant: Tenant) -> None:
        self._library, self._tenant = library, tenant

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
            latest = self._library.latest(source) if stamp and not tenant.streams else None
            if latest is not None and matches(latest, fingerprint, stamp):
                tenant.reader = for_job(latest, tenant.runner)
                self._library.remember(source, tenant.reader)
            if (reader := tenant.reader) is None or not matches(reader, fingerprint, stamp):
                reader = self._open(source, context)
            check_matches(reader, fingerprint, stamp)
            return reader

    def _open(self, source: pb.Source, context: Context) -> Reader:
        library = self._library
        reader = open_reader(
            source,
            library.storage.for_source(Activity()),
            self._tenant.runner,
            context,
            library.attachments.of(source),
            lambda part: library.as_it_is_now(part, None, context),
        )
        self._tenant.reader, self._tenant.sessions = reader, {}
        self._library.remember(source, reader)
        return reader
