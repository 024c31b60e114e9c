"""The life of a server process: it starts a coordinator, workers or both, and answers probes."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from feedline.wire import channel
from feedline.wire.auth import Gate
from feedline_server.coordinator.replica import CoordinatorSettings, Replica
from feedline_server.process.supervisor import Supervised
from feedline_server.system import listening
from feedline_server.worker.settings import WorkerSettings

# gRPC health checks on a port of their own. Kubernetes' probes speak no TLS, must reach a standby,
# and must not fail while a worker process restarts. The service "" tells whether it is ready, and
# "liveness" that it responds at all.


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


Workers = Callable[[str], Sequence[WorkerSettings]]


@dataclass(frozen=True)
class Watching:
    """Where Kubernetes' probes and Prometheus are answered, if anywhere."""

    health: str | None = None
    metrics: str | None = None


def run(
    coordinator: CoordinatorSettings | None,
    workers: Workers,
    on_ready: Callable[[str], None],
    lifeline: int | None = None,
    watching: Watching | None = None,
) -> None:
    """Runs until SIGTERM, SIGINT, or the end of the descriptor `lifeline`.

    Both callbacks get the coordinator's address, or "" if there is none in this process.
    """
    listening.allow_many_descriptors()
    asyncio.run(_run(coordinator, workers, on_ready, lifeline, watching or Watching()))


async def _run(
    settings: CoordinatorSettings | None,
    workers: Workers,
    on_ready: Callable[[str], None],
    lifeline: int | None,
    watching: Watching,
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    replica = Replica(settings) if settings else None
    children: list[Supervised] = []
    tasks: list[asyncio.Task[None]] = []

    def start(work: Coroutine[Any, Any, None]) -> None:
        tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(lambda _: stop.set())

    async def bring_up() -> None:
        if replica is not None:
            await replica.has_started.wait()
        address = replica.address if replica else ""
        children.extend(map(Supervised, workers(address)))
        for child in children:
            start(child.run())
        for child in children:
            await child.ready.wait()
        await set_ready(True)  # A standby too, or a rolling update would wait for it for ever.
        if replica is not None:
            await replica.declare_healthy()
            await replica.has_served.wait()
        on_ready(address)
        await stop.wait()

    async with contextlib.AsyncExitStack() as stack:
        set_ready = await stack.enter_async_context(answering(watching.health))
        if watching.metrics:
            from feedline_server.process import (
                metrics,  # Slow to import, and a private server has none.
            )

            stack.enter_context(metrics.serving(watching.metrics, replica, children))
        if lifeline is not None:
            loop.add_reader(lifeline, stop.set)
        if replica is not None:
            start(replica.run())
        start(bring_up())
        await stop.wait()
        if lifeline is not None:
            loop.remove_reader(lifeline)
        await set_ready(False)
        # The workers end first, while the coordinator can still send their ranks elsewhere.
        for ending in (tasks[bool(replica) :], tasks):
            for task in ending:
                task.cancel()
            await asyncio.wait(ending)
        for error in [task.exception() for task in tasks if not task.cancelled()]:
            if error is not None:
                raise error
