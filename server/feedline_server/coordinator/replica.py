"""A coordinator's life: wait to be elected, serve, and if it is deposed wait again.

A standby does not listen, so a caller that tries each replica finds the leader.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, field

from feedline.errors import StateError, UnavailableError
from feedline.wire.auth import Gate
from feedline_server.coordinator import etcd, service
from feedline_server.coordinator.etcd import EtcdStore
from feedline_server.coordinator.store import SqliteStore, Store
from feedline_server.system import listening

_log = logging.getLogger(__name__)
_STAND_SECONDS = 0.25
# An etcd that has never answered is more likely a mistake than an outage.
_FIRST_ANSWER_SECONDS = 10.0


@dataclass(frozen=True)
class CoordinatorSettings:
    listen: str
    state: str | None
    gate: Gate
    etcd_access: etcd.Access = field(default_factory=etcd.Access, repr=False)


class Replica:
    def __init__(self, settings: CoordinatorSettings) -> None:
        self._settings = settings
        self._has_reached_etcd = False
        self._healthy = False
        self.address = settings.listen
        # None while it stands by.
        self.serving: service.Coordinator | None = None
        # Set once it has served, and once it has served or seen another lead.
        self.has_served, self.has_started = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """Ends only by cancellation, or by an error in the settings or the store."""
        while True:
            try:
                with contextlib.closing(await self._store()) as store:
                    await self._serve(store)
            except etcd.DeposedError as error:
                _log.warning("%s; standing by", error, extra={"event": "deposed"})

    async def declare_healthy(self) -> None:
        self._healthy = True
        if self.serving is not None:
            await self.serving.set_healthy(True)

    async def _serve(self, store: Store) -> None:
        async with service.serving(self.address, store, self._settings.gate) as coordinator:
            self.serving, self.address = coordinator, coordinator.address
            try:
                await coordinator.set_healthy(self._healthy)
                self.has_served.set()
                self.has_started.set()
                await coordinator.runtime.run()
            finally:
                self.serving = None

    async def _store(self) -> Store:
        url, access = self._settings.state, self._settings.etcd_access
        if url is None or not etcd.is_url(url):
            return SqliteStore(url)
        cluster, began, warned = etcd.Etcd(url, access), time.monotonic(), False
        if not self._has_reached_etcd:
            # A mistake must show now, and not when the leader dies.
            self.address = await listening.try_out(self.address, self._settings.gate)
        while True:
            try:
                term = await asyncio.to_thread(etcd.stand, cluster)
            except UnavailableError as error:
                if not self._has_reached_etcd and time.monotonic() - began > _FIRST_ANSWER_SECONDS:
                    raise StateError(f"{error}. Check --state and the --etcd flags") from None
                if self._has_reached_etcd and not warned:
                    _log.warning("%s; retrying", error, extra={"event": "etcd_unavailable"})
                    warned = True
            else:
                self._has_reached_etcd, warned = True, False
                if term is not None:
                    _log.info("this coordinator leads", extra={"event": "elected"})
                    return EtcdStore(etcd.Etcd(url, access), term)
                self.has_started.set()
            await asyncio.sleep(_STAND_SECONDS)
