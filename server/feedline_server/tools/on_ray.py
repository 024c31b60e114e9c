"""Runs the parts of a job as Ray tasks. Ray does the scheduling and the retries."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from feedline.errors import FeedlineError, SpecError, UnavailableError, needed
from feedline.wire import channel
from feedline.wire.auth import Credentials
from feedline.wire.urls import is_url

R = TypeVar("R")

_log = logging.getLogger(__name__)
# Several, so that the CPUs end at about the same time, and a dead node loses little work.
_PARTS_PER_CPU = 4
# For a cluster that its autoscaler has shrunk to nothing, and will grow for the waiting tasks.
_ASSUMED_CPUS = 16
_RETRIES = 5
_CONNECT_SECONDS = 5.0
_CLIENT_SCHEME = "ray://"
_ADDRESSES = (
    "On a node of the cluster, give auto or the HOST:PORT that `ray start --head` printed. "
    "From elsewhere, give ray://HOST:10001"
)


def run_parts(
    address: str, work: Callable[[int, int], R], most: int, done: Callable[[R], None]
) -> None:
    """Runs `work(i, count)` on the cluster for each i below a count of at most `most`.

    A part runs again if its node dies or it raises UnavailableError, so it must be safe to repeat.
    `done` gets each part's result once, in this thread, in the order in which they finish. Any
    other error ends all the parts. This process must not be connected to Ray already.
    """
    ray = needed("ray", "ray", "running on a Ray cluster")
    _check_address(address)
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError) as error:
        raise SpecError(
            f"cannot join the Ray cluster at {address} ({error}). {_ADDRESSES}"
        ) from None
    try:
        count = min(most, _PARTS_PER_CPU * _cpus(ray))
        task = ray.remote(_run_part).options(
            num_cpus=1,
            max_retries=_RETRIES,
            retry_exceptions=[UnavailableError],
            runtime_env={"env_vars": _variables()},
        )
        stored = ray.put(work)  # Once, as it may hold a long list of files.
        waiting = {task.remote(stored, part, count): part for part in range(count)}
        while waiting:
            (finished,), _ = ray.wait(list(waiting))
            done(_result(ray, finished, f"part {waiting.pop(finished)} of {count}"))
    finally:
        ray.shutdown()  # Ray then ends the tasks that are left.


def _run_part(work: Callable[[int, int], R], part: int, count: int) -> R:
    return work(part, count)


def _cpus(ray: Any) -> int:
    if cpus := int(ray.cluster_resources().get("CPU", 0)):
        return cpus
    _log.warning("the Ray cluster has no CPUs, so the work waits for nodes to join it")
    return _ASSUMED_CPUS


def _variables() -> dict[str, str]:
    """No credential is among them, since Ray shows a task's variables to the whole cluster."""
    variables = {"FEEDLINE_THREADS": "1"}
    if shared := os.environ.get("FEEDLINE_SHARED_INDEX"):
        variables["FEEDLINE_SHARED_INDEX"] = shared if is_url(shared) else os.path.abspath(shared)
    return variables


def _result(ray: Any, finished: Any, name: str) -> Any:
    try:
        return ray.get(finished)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, FeedlineError):
            raise error.cause from None
        raise  # It is also of its cause's class, and has the task's traceback.
    except ray.exceptions.RayError as error:
        raise FeedlineError(f"Ray could not finish {name}: {error}") from None


def _check_address(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    if address in ("auto", "local"):
        return
    try:
        host, port = channel.split(target := address.removeprefix(_CLIENT_SCHEME))
    except SpecError:
        raise SpecError(f"{address!r} is not the address of a Ray cluster. {_ADDRESSES}") from None
    try:
        socket.create_connection((host.strip("[]"), port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SpecError(f"no Ray cluster answers at {address} ({error}). {_ADDRESSES}") from None
    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return
    with channel.connect(target, Credentials()) as connection:
        try:
            grpc.channel_ready_future(connection).result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise SpecError(
                f"what answers at {address} is not a Ray cluster, though it may be the dashboard "
                f"of one. {_ADDRESSES}"
            ) from None
