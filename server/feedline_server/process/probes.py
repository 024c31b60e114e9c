"""gRPC health checks on a port of their own.

Kubernetes' probes speak no TLS, must reach a standby, and must not fail while a worker process
restarts. The service "" tells whether it is ready, and "liveness" that it responds at all.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from feedline.wire import channel
from feedline.wire.auth import Gate
from feedline_server.system import listening


@contextlib.asynccontextmanager
async def answering(address: str | None) -> AsyncIterator[Callable[[bool], Awaitable[None]]]:
    """Gives the function that says whether the process is ready."""
    checks = cast(Any, health).aio.HealthServicer()

    async def set_ready(ready: bool) -> None:
        await checks.set(
            "", HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING
        )

    await set_ready(False)
    await checks.set("liveness", HealthCheckResponse.SERVING)
    async with contextlib.AsyncExitStack() as stack:
        if address:
            server: Any = grpc.aio.server(options=channel.SERVER_OPTIONS)
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            listening.bind(server, address, Gate(), "--health-listen")
            await server.start()
            stack.push_async_callback(server.stop, None)
        yield set_ready
