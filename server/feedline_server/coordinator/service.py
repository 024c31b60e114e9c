"""The coordinator's gRPC server. It only carries messages to and from the decisions."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
import urllib.parse
from collections.abc import AsyncIterator, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from feedline.errors import SpecError, UnavailableError
from feedline.v1 import admin_pb2_grpc, coordinator_pb2_grpc
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.activity_pb2 import Activity
from feedline.wire import channel
from feedline.wire.auth import Gate
from feedline_server.coordinator import ranks, workers
from feedline_server.coordinator.admin import AdminService
from feedline_server.coordinator.runtime import CoordinatorRuntime
from feedline_server.coordinator.store import Store
from feedline_server.system import listening

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_WORKERS_FOUND = 8
_ANNOUNCED_SECONDS = 3.0
# Polled, since waking every worker's stream at each rank's report would cost far more.
_ORDERS_SECONDS = 0.2
_SERVICES = ("feedline.v1.Coordinator", "feedline.v1.Admin")
# When a large job starts, its ranks all call at once. gRPC would begin to refuse them at 1,000.
_BACKLOG = [
    ("grpc.server.max_pending_requests", 1 << 17),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
]


class CoordinatorService:
    def __init__(self, runtime: CoordinatorRuntime) -> None:
        self._runtime = runtime
        # By process: what it last announced, and when.
        self._starting: dict[str, tuple[Activity, float]] = {}

    async def FindWorkers(self, request: pb.FindWorkersRequest, context: Any) -> Any:
        async with self._runtime.call("trainer", context):
            found = workers.serving(self._runtime.state)
            found.sort(key=lambda worker: worker.host != request.host)
            starting = [activity for activity, _ in self._still_starting().values()]
            return pb.FindWorkersResponse(workers=found[:_WORKERS_FOUND], starting=starting)

    async def Announce(self, request: pb.Announcement, context: Any) -> Any:
        async with self._runtime.call("worker", context):
            self._starting = self._still_starting()
            if request.process in self._starting or len(self._starting) < _WORKERS_FOUND:
                self._starting[request.process] = request.activity, time.monotonic()
            return pb.Noted()

    async def CheckStart(self, request: pb.Start, context: Any) -> Any:
        async with self._runtime.call("trainer", context):
            ranks.check(self._runtime.state, request)
            return pb.Noted()

    async def Attend(self, reports: AsyncIterator[pb.RankReport], context: Any) -> None:
        runtime, reports = self._runtime, aiter(reports)
        async with runtime.call("trainer", context):
            first = await anext(reports, None)
            if first is None or not first.HasField("join"):
                raise SpecError("an Attend stream must begin with a Join")
            join, waker = first.join, asyncio.Event()
            await self._join(join, waker)
            key = (join.job, join.rank)
            about = {"job": join.job, "rank": join.rank, "host": join.host}
            _log_event("rank_joined", "rank %(rank)d of job %(job)r joined from %(host)r", about)
            runtime.wakers.setdefault(key, set()).add(waker)
            try:
                await _until_either(
                    self._hear_rank(first, reports, waker), self._tell_rank(first, context, waker)
                )
            finally:
                runtime.wakers[key].remove(waker)
                if not runtime.wakers[key]:
                    del runtime.wakers[key]
                ranks.disconnect(runtime.state, join, waker, time.monotonic())
                _log_event("rank_gone", "rank %(rank)d of job %(job)r has gone", about)

    async def Register(self, reports: AsyncIterator[pb.WorkerReport], context: Any) -> None:
        runtime, reports = self._runtime, aiter(reports)
        async with runtime.call("worker", context):
            first = await anext(reports, None)
            if first is None:
                return
            name, connection = first.endpoint.name, object()
            first.endpoint.address = _reachable(first.endpoint.address, context.peer())
            workers.register(runtime.state, first.endpoint, connection, time.monotonic())
            about = {"worker": name, "address": first.endpoint.address}
            _log_event("worker_joined", "worker %(worker)r joined at %(address)r", about)
            try:
                await _until_either(
                    self._hear_worker(first, reports, connection), self._tell_worker(name, context)
                )
            finally:
                _log_event("worker_gone", "worker %(worker)r has gone", about)
                with contextlib.suppress(UnavailableError):  # A restart keeps its workers.
                    workers.disconnect(runtime.state, name, connection, time.monotonic())

    def _still_starting(self) -> dict[str, tuple[Activity, float]]:
        since = time.monotonic() - _ANNOUNCED_SECONDS
        return {process: each for process, each in self._starting.items() if each[1] > since}

    async def _join(self, join: pb.Join, connection: object) -> None:
        since = time.monotonic()
        while True:
            try:
                ranks.join(self._runtime.state, join, connection, since, time.monotonic())
            except UnavailableError:
                self._runtime.check_running()
                await self._runtime.next_change()
            else:
                self._runtime.announce()
                return

    async def _hear_rank(
        self, first: pb.RankReport, reports: AsyncIterator[pb.RankReport], waker: asyncio.Event
    ) -> None:
        report: pb.RankReport | None = first
        while report is not None:
            ranks.report(self._runtime.state, first.join, waker, report, time.monotonic())
            if report.leaving:
                return
            waker.set()
            self._runtime.announce()
            report = await anext(reports, None)

    async def _tell_rank(self, first: pb.RankReport, context: Any, waker: asyncio.Event) -> None:
        told = None
        while True:
            waker.clear()
            self._runtime.check_running()
            view = ranks.view(self._runtime.state, first.join, waker, first.fence)
            if view != told:
                await context.write(told := view)
            await waker.wait()

    async def _hear_worker(
        self, first: pb.WorkerReport, reports: AsyncIterator[pb.WorkerReport], connection: object
    ) -> None:
        report: pb.WorkerReport | None = first
        while report is not None:
            workers.report(
                self._runtime.state, first.endpoint.name, connection, report, time.monotonic()
            )
            self._runtime.announce()
            report = await anext(reports, None)

    async def _tell_worker(self, name: str, context: Any) -> None:
        told = None
        while worker := self._runtime.state.workers.get(name):
            self._runtime.check_running()
            if worker.record.drained != told:
                told = worker.record.drained
                await context.write(pb.WorkerOrders(drain=told))
            await asyncio.sleep(_ORDERS_SECONDS)
        raise UnavailableError("this worker must register again")


def _log_event(event: str, message: str, about: Mapping[str, object]) -> None:
    _log.info(message, about, extra={"event": event, **about})


async def _until_either(*work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())


def _reachable(address: str, peer: str) -> str:
    """Completes the address of a worker that listens on every interface."""
    if channel.unix_path(address) is not None:
        return address
    host, port = channel.split(address)
    if not channel.is_wildcard(host):
        return address
    family, _, seen_at = urllib.parse.unquote(peer).partition(":")
    if family == "unix" or channel.is_local(seen_at):
        return f":{port}"
    return f"{channel.split(seen_at)[0]}:{port}"


@dataclass
class Coordinator:
    address: str
    runtime: CoordinatorRuntime
    _checks: Any

    async def set_healthy(self, healthy: bool) -> None:
        reply = health_pb2.HealthCheckResponse
        for name in ("", *_SERVICES):
            await self._checks.set(name, reply.SERVING if healthy else reply.NOT_SERVING)


@contextlib.asynccontextmanager
async def serving(listen: str, store: Store, gate: Gate) -> AsyncIterator[Coordinator]:
    """It answers calls at once, but its health is NOT_SERVING until the caller says otherwise."""
    runtime = CoordinatorRuntime(store, gate)
    server: Any = grpc.aio.server(options=[*channel.SERVER_OPTIONS, *_BACKLOG])
    coordinator_pb2_grpc.add_CoordinatorServicer_to_server(
        cast(Any, CoordinatorService(runtime)), server
    )
    admin_pb2_grpc.add_AdminServicer_to_server(cast(Any, AdminService(runtime)), server)
    checks = cast(Any, health).aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    coordinator = Coordinator(listening.bind(server, listen, gate), runtime, checks)
    await coordinator.set_healthy(False)
    await server.start()
    try:
        yield coordinator
    finally:
        runtime.stop()
        await server.stop(1.0)
