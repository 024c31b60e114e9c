"""The coordinator's gRPC server."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from feedline.v1 import admin_pb2_grpc, coordinator_pb2_grpc
from feedline.wire import channel
from feedline.wire.auth import Gate
from feedline_server.coordinator.admin import AdminService
from feedline_server.coordinator.runtime import CoordinatorRuntime
from feedline_server.coordinator.service import CoordinatorService
from feedline_server.coordinator.store import Store
from feedline_server.system import listening

_SERVICES = ("feedline.v1.Coordinator", "feedline.v1.Admin")
# When a large job starts, its ranks all call at once. gRPC would begin to refuse them at 1,000.
_BACKLOG = [
    ("grpc.server.max_pending_requests", 1 << 17),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
]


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
