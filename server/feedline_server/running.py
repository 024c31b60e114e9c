"""The life of a server process: start a coordinator, workers or both, and stop them in order."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import joblib

from feedline.wire.auth import Gate
from feedline_server import listening
from feedline_server.coordinator import server
from feedline_server.supervisor import Supervised
from feedline_server.worker.settings import WorkerSettings


@dataclass(frozen=True)
class CoordinatorSettings:
    listen: str
    state: str | None
    gate: Gate


def available_threads() -> int:
    """The cores that this process may use, within its cgroup's quota, rounded up."""
    return int(joblib.cpu_count())


def run(
    coordinator: CoordinatorSettings | None,
    workers: Callable[[str], Sequence[WorkerSettings]],
    on_ready: Callable[[str], None],
    lifeline: int | None = None,
) -> None:
    """Runs until SIGTERM, SIGINT, or the end of the descriptor `lifeline`.

    Both callbacks get the coordinator's address, or "" if there is none in this process.
    """
    listening.allow_many_descriptors()
    asyncio.run(_run(coordinator, workers, on_ready, lifeline))


async def _run(
    settings: CoordinatorSettings | None,
    workers: Callable[[str], Sequence[WorkerSettings]],
    on_ready: Callable[[str], None],
    lifeline: int | None,
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if lifeline is not None:
        loop.add_reader(lifeline, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        coordinator = None
        if settings is not None:
            serving = server.serving(settings.listen, settings.state, settings.gate)
            coordinator = await stack.enter_async_context(serving)
        address = coordinator.address if coordinator else ""
        children = [Supervised(each) for each in workers(address)]

        async def announce() -> None:
            for child in children:
                await child.ready.wait()
            if coordinator is not None:
                await coordinator.set_healthy(True)
            on_ready(address)
            await stop.wait()

        work: list[Awaitable[object]] = [stop.wait()]
        if coordinator is not None:
            work.append(coordinator.hub.run())
        tasks = [
            asyncio.ensure_future(each)
            for each in (*work, announce(), *(c.run() for c in children))
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if lifeline is not None:
            loop.remove_reader(lifeline)
        # The workers end first, while the coordinator can still send their ranks elsewhere.
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in done:
            task.result()
