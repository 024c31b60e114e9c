"""What the coordinator's RPCs share: the state, its store, and ways to wait for a change."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from feedline.errors import FeedlineError, StateError, UnavailableError
from feedline.wire import status
from feedline.wire.auth import Gate, Role
from feedline_server.coordinator import ranks, workers
from feedline_server.coordinator.records import Fact, State
from feedline_server.coordinator.store import Store

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25


class CoordinatorRuntime:
    """Lives on one event loop, so a decision is never interleaved with another."""

    def __init__(self, store: Store, gate: Gate) -> None:
        self._store = store
        self._gate = gate
        self._changed = asyncio.Event()
        self._failure: StateError | None = None
        self.state = State(store.read(), self._journal, time.monotonic())
        self._stopping = False
        # What wakes each rank's streams: a replaced one is still open for a moment.
        self.wakers: dict[tuple[str, int], set[asyncio.Event]] = {}

    async def run(self) -> None:
        """Ends leases as time passes. Raises if the store fails."""
        last = time.monotonic()
        while self._failure is None:
            await asyncio.sleep(_TICK_SECONDS)
            last, gap = time.monotonic(), time.monotonic() - last
            # After a pause of this process, reports are waiting to be read.
            if gap < 4 * _TICK_SECONDS:
                with contextlib.suppress(UnavailableError):
                    self.check_running()
                    ranks.expire(self.state, last)
                    workers.expire(self.state, last)
                self.announce()
        raise self._failure

    def stop(self) -> None:
        """Ends every call with UNAVAILABLE, and stores nothing more."""
        self._stopping = True
        self.state.tell_everyone()
        self.announce()

    def announce(self) -> None:
        """Wakes whatever waits on the state. Call it after each decision."""
        while self.state.to_tell:
            for waker in self.wakers.get(self.state.to_tell.pop(), ()):
                waker.set()
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        self.announce()
        while not condition():
            await self._changed.wait()
            self.check_running()

    async def next_change(self) -> None:
        await self._changed.wait()

    def check_running(self) -> None:
        try:
            self._store.check()
        except StateError as error:
            self._failure = self._failure or error
        # A write that failed may yet be on disk, so only a restart can say what is true.
        if self._failure is not None or self._stopping:
            raise UnavailableError("the coordinator is stopping")

    @contextlib.asynccontextmanager
    async def call(self, role: Role, context: Any) -> AsyncIterator[None]:
        """Admits a call, and turns its errors into a status."""
        try:
            self._gate.admit(role, context)
            self.check_running()
            yield
        except Exception as error:
            if not isinstance(error, FeedlineError):
                _log.exception("a call failed")
            await context.abort(*status.for_abort(error))
        finally:
            self.announce()

    def _journal(self, facts: list[Fact]) -> None:
        self.check_running()
        try:
            self._store.write(facts)
        except StateError as error:
            self._failure = error
            self.check_running()
