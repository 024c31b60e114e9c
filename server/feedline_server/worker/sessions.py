"""The Loaders that a worker knows of: what each is waiting for, and what is kept for it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from feedline.v1.activity_pb2 import Activity
from feedline.wire import limits
from feedline_server.jit.kernel_cache import COMPILING
from feedline_server.sources.base import Reader
from feedline_server.system.context import Context
from feedline_server.worker.tenants import Tenant

_KEPT_SECONDS = 60.0
_MOST_ACTIVITIES = 8


class _Kept(NamedTuple):
    reader: Reader
    held: contextlib.ExitStack
    until: float


class Sessions:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[Context, tuple[str, Tenant]] = {}
        self._kept: dict[str, _Kept] = {}

    @contextlib.contextmanager
    def during(self, session: str, tenant: Tenant, context: Context) -> Iterator[None]:
        self._calls[context] = session, tenant
        try:
            yield
        finally:
            del self._calls[context]

    def activities(self, session: str) -> list[Activity]:
        calls = {c: tenant for c, (own, tenant) in self._calls.copy().items() if own == session}
        found = [each.snapshot() for each in {context.activity for context in calls} if each]
        found += [each for tenant in set(calls.values()) for each in tenant.runner.activities()]
        if calls and (compiling := COMPILING.snapshot()).what:
            found.append(compiling)
        return found[:_MOST_ACTIVITIES]

    def keep(self, session: str, reader: Reader, held: contextlib.ExitStack) -> None:
        """From a Loader's Describe until its Read, so that the data set is not opened twice."""
        with self._lock:
            replaced = self._kept.pop(session, None)
            self._kept[session] = _Kept(reader, held, time.monotonic() + _KEPT_SECONDS)
            surplus = list(self._kept)[: -limits.STREAMS_PER_WORKER]
        if replaced:
            replaced.held.close()
        for each in surplus:
            self.let_go(each)

    def let_go(self, session: str) -> None:
        with self._lock:
            kept = self._kept.pop(session, None)
        if kept:
            kept.held.close()

    def expire(self) -> None:
        for session, kept in self._kept.copy().items():
            if kept.until < time.monotonic():
                self.let_go(session)
