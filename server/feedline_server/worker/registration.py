"""Keeps a worker registered, through any restart of the coordinator."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from feedline.errors import FeedlineError, RefusedError, UnavailableError
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.coordinator_pb2_grpc import CoordinatorStub
from feedline.wire import status
from feedline.wire.channel import connect
from feedline_server.worker.service import WorkerService
from feedline_server.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
_REPORT_SECONDS, _DRAINING_REPORT_SECONDS = 1.0, 0.1
_RETRY_SECONDS = 0.05
_DRAINED = "it is drained"


class Registration:
    def __init__(
        self,
        settings: WorkerSettings,
        identity: pb.WorkerReport,
        service: WorkerService,
        on_registered: Callable[[], None],
        give_up: Callable[[FeedlineError], None],
    ) -> None:
        self._settings = settings
        self._identity = identity
        self._service = service
        self._on_registered = on_registered
        self._give_up = give_up
        self._wake = threading.Event()
        self._trouble = ""
        self._was_registered = False
        threading.Thread(target=self._run, name="registration", daemon=True).start()

    def report_now(self) -> None:
        self._wake.set()

    def _run(self) -> None:
        settings = self._settings
        stub = CoordinatorStub(connect(settings.coordinator, settings.credentials))
        began = time.monotonic()
        while True:
            ended = threading.Event()
            try:
                for orders in stub.Register(
                    self._reports(ended), metadata=settings.credentials.metadata
                ):
                    self._obey(orders)
            except grpc.RpcError as failure:
                error = status.from_rpc(failure)
                # A name may be held by this worker's last incarnation, until its lease ends.
                passing = isinstance(error, UnavailableError | RefusedError)
                if not (passing or self._was_registered):
                    self._give_up(type(error)(f"the coordinator refuses this worker: {error}"))
                    return
                if type(error).__name__ != self._trouble and time.monotonic() - began > 2:
                    self._trouble = type(error).__name__
                    _log.warning("cannot register at %s, retrying: %s", settings.coordinator, error)
            finally:
                ended.set()
            time.sleep(_RETRY_SECONDS)

    def _obey(self, orders: pb.WorkerOrders) -> None:
        self._trouble, self._was_registered = "", True
        self._on_registered()
        if self._service.refusal in (None, _DRAINED):  # A worker that is stopping stays so.
            self._service.refuse_streams(_DRAINED if orders.drain else None)
        self.report_now()

    def _reports(self, ended: threading.Event) -> Iterator[pb.WorkerReport]:
        service = self._service
        then, samples, rate = time.monotonic(), service.samples, 0.0
        while not ended.is_set():
            self._wake.clear()
            if (now := time.monotonic()) - then >= _REPORT_SECONDS:
                then, samples, rate = (
                    now,
                    service.samples,
                    (service.samples - samples) / (now - then),
                )
            draining = service.refusal is not None
            streams, buffer_bytes = service.load()
            report = pb.WorkerReport(
                streams=streams,
                draining=draining,
                samples=service.samples,
                samples_per_second=rate,
                buffer_bytes=buffer_bytes,
            )
            report.MergeFrom(self._identity)
            yield report
            self._wake.wait(_DRAINING_REPORT_SECONDS if draining and streams else _REPORT_SECONDS)
