"""A worker process, as its supervisor starts it.

Descriptor 0 is a socket to the supervisor. The settings arrive on it, so that no token shows among
the arguments, and the worker ends at once when it closes. The worker writes lines of JSON to it:
its address, that it has registered, an error if it cannot go on, and its report each second.
"""

from __future__ import annotations

import gc
import json
import logging
import os
import pickle
import select
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from feedline.errors import FeedlineError
from feedline.v1.coordinator_pb2 import Endpoint, WorkerReport
from feedline.v1.worker_pb2 import Order
from feedline.wire import channel, limits
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.jit.kernel_cache import COMPILING
from feedline_server.kernels.choose import backend_for_worker
from feedline_server.ordering.order import ids_at
from feedline_server.process import logs
from feedline_server.system import listening, tuning
from feedline_server.system.context import on_own_thread
from feedline_server.worker.registration import Registration, announced
from feedline_server.worker.service import SERVICE_NAME, WorkerService
from feedline_server.worker.settings import WorkerSettings

_log = logging.getLogger("feedline_server.worker")
_WIND_DOWN_SECONDS = 5.0
# Beside the streams: for Describe, Explain, health and reflection.
_SPARE_HANDLERS = 1024


class _Supervisor:
    def __init__(self) -> None:
        self._socket = socket.socket(fileno=0)
        with self._socket.makefile("rb") as stream:
            self.settings: WorkerSettings = pickle.load(stream)
        tuning.keep_freed_memory(self.settings.threads)
        self.report: Callable[[], WorkerReport] = WorkerReport
        threading.Thread(target=self._watch, name="lifeline", daemon=True).start()

    def tell(self, **news: str) -> None:
        self._socket.sendall(json.dumps(news).encode() + b"\n")

    def give_up(self, error: FeedlineError) -> NoReturn:
        self.tell(error=str(error))
        os._exit(1)

    def _watch(self) -> None:
        try:
            while not select.select([self._socket], [], [], 1.0)[0]:
                self.tell(report=self.report().SerializeToString().hex())
        finally:
            os._exit(0)


class _ThreadForEachCall(ThreadPoolExecutor):
    """A pool would keep the threads of its busiest moment for good, with their memory."""

    def submit(self, call: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        return on_own_thread(partial(call, *arguments, **named), "rpc")


def _serve(supervisor: _Supervisor, stop: threading.Event) -> None:
    settings = supervisor.settings
    sandbox = Sandbox()
    if settings.is_restart:  # The first steps that it is asked for will be suspect.
        threading.Thread(target=sandbox.crash_of, args=(b"",), daemon=True).start()
    with announced(settings, COMPILING):
        # Nearly every job shuffles, and Numba is slow to load its first kernel. This goes first,
        # as a card's probe may go on compiling behind it.
        ids_at(Order(shuffle=True), 0, 2, np.arange(2))
        backend = backend_for_worker(
            settings.device, settings.gpu_memory, settings.marks_bytes, settings.threads
        )
    service = WorkerService(settings, backend, sandbox)
    options = [*channel.SERVER_OPTIONS, *channel.KEEPALIVE]
    server = grpc.server(
        _ThreadForEachCall(),
        [service.handler()],
        options=options,
        maximum_concurrent_rpcs=limits.STREAMS_PER_WORKER + _SPARE_HANDLERS,
    )
    checks = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    checks.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = listening.bind(server, settings.listen, settings.gate)
    server.start()
    gc.freeze()  # Or each full collection would walk all of Numba.
    gc.enable()

    host = channel.host_name()
    name = settings.name or f"{host}-{os.path.basename(address.rpartition(':')[2])}"
    endpoint = Endpoint(name=name, address=settings.advertise or address, host=host)
    endpoint.has_cache = settings.cache_bytes > 0
    endpoint.tls_name = settings.tls_name
    identity = WorkerReport(endpoint=endpoint)
    supervisor.report = service.report
    _log.info("worker %s is on %s: %s, %d threads", name, address, backend.device, settings.threads)
    supervisor.tell(address=address)
    registered = partial(supervisor.tell, registered=name)
    registration = Registration(settings, identity, service, registered, supervisor.give_up)

    stop.wait()
    registration.is_stopping = True
    checks.enter_graceful_shutdown()
    service.refuse_streams("it is stopping")
    registration.report_now()
    service.wait_until_idle(_WIND_DOWN_SECONDS)
    server.stop(None).wait(1.0)


def main() -> NoReturn:
    gc.disable()  # Until it is ready: starting makes many objects, and no garbage.
    tuning.wake_without_preempting()
    stop = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to handle.
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    supervisor = _Supervisor()
    logs.configure(supervisor.settings.log_level, supervisor.settings.log_format)
    listening.allow_many_descriptors()
    try:
        _serve(supervisor, stop)
    except FeedlineError as error:
        supervisor.give_up(error)
    os._exit(0)  # Nothing is left to save, and a thread may be stuck in a read.


if __name__ == "__main__":
    main()
