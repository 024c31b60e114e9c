"""Keeps a worker registered, through any restart of the coordinator."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from feedline.errors import FeedlineError, RefusedError, UnavailableError
from feedline.v1 import activity_pb2
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.coordinator_pb2_grpc import CoordinatorStub
from feedline.wire import channel, status
from feedline.wire.replicas import Replicas
from feedline_server.system.activity import Activity, reported, shown
from feedline_server.worker.service import WorkerService
from feedline_server.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
_REPORT_SECONDS, _DRAINING_REPORT_SECONDS = 1.0, 0.1
_RETRY_SECONDS, _QUIET_SECONDS = 0.05, 2.0
_DRAINED = "it is drained"


@contextlib.contextmanager
def announced(settings: WorkerSettings, activity: Activity) -> Iterator[None]:
    """Tells trainers that wait for a worker, and the operator, what this one is doing first."""

    def announce(now: activity_pb2.Activity) -> None:
        if not now.what:
            return
        message = pb.Announcement(process=f"{channel.host_name()}-{os.getpid()}", activity=now)
        try:
            CoordinatorStub(replicas.channel).Announce(
                message, timeout=1.0, metadata=settings.credentials.metadata
            )
        except grpc.RpcError:
            replicas.try_next()

    with contextlib.ExitStack() as stack:
        replicas = Replicas(settings.coordinator, settings.credentials)
        stack.callback(replicas.close)
        stack.enter_context(reported(activity, announce))
        if not settings.is_private:  # Its trainer shows it.
            stack.enter_context(shown(activity))
        yield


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
        self._failing_since = math.inf
        self.is_stopping = False
        threading.Thread(target=self._run, name="registration", daemon=True).start()

    def report_now(self) -> None:
        self._wake.set()

    def _run(self) -> None:
        settings = self._settings
        replicas = Replicas(settings.coordinator, settings.credentials)
        while True:
            ended = threading.Event()
            try:
                for orders in CoordinatorStub(replicas.channel).Register(
                    self._reports(ended), metadata=settings.credentials.metadata
                ):
                    self._obey(orders)
            except grpc.RpcError as failure:
                error = status.from_rpc(failure)
                replicas.try_next()
                # A name may be held by this worker's last incarnation, until its lease ends.
                passing = isinstance(error, UnavailableError | RefusedError)
                if not (passing or self._was_registered):
                    self._give_up(type(error)(f"the coordinator refuses this worker: {error}"))
                    return
                self._failing_since = min(self._failing_since, time.monotonic())
                is_lasting = time.monotonic() - self._failing_since > _QUIET_SECONDS
                if is_lasting and type(error).__name__ != self._trouble and not self.is_stopping:
                    self._trouble = type(error).__name__
                    _log.warning("cannot register at %s, retrying: %s", settings.coordinator, error)
            finally:
                ended.set()
            time.sleep(_RETRY_SECONDS)

    def _obey(self, orders: pb.WorkerOrders) -> None:
        self._trouble, self._was_registered, self._failing_since = "", True, math.inf
        self._on_registered()
        if self._service.refusal in (None, _DRAINED):  # A worker that is stopping stays so.
            self._service.refuse_streams(_DRAINED if orders.drain else None)
        self.report_now()

    def _reports(self, ended: threading.Event) -> Iterator[pb.WorkerReport]:
        then, before, rates = time.monotonic(), self._service.report(), pb.WorkerReport()
        while not ended.is_set():
            self._wake.clear()
            now, report = time.monotonic(), self._service.report()
            if (seconds := now - then) >= _REPORT_SECONDS:
                rates.samples_per_second = (report.samples - before.samples) / seconds
                busy = (report.busy_seconds - before.busy_seconds) / report.threads
                then, before, rates.busy_share = now, report, min(busy / seconds, 1.0)
            report.samples_per_second, report.busy_share = (
                rates.samples_per_second,
                rates.busy_share,
            )
            report.MergeFrom(self._identity)
            yield report
            winding_down = report.draining and report.streams
            self._wake.wait(_DRAINING_REPORT_SECONDS if winding_down else _REPORT_SECONDS)
