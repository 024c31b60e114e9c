"""The way to a coordinator, at an address or on the private server, and to its workers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from feedline.errors import FeedlineError, UnavailableError
from feedline.loader.transport.embedded import PrivateServer
from feedline.loader.transport.luggage import Luggage
from feedline.loader.transport.waiting import Wait
from feedline.v1 import coordinator_pb2, coordinator_pb2_grpc, worker_pb2
from feedline.v1.coordinator_pb2 import Endpoint
from feedline.v1.worker_pb2_grpc import WorkerStub
from feedline.wire import status
from feedline.wire.auth import Credentials
from feedline.wire.channel import connect, host_name, resolve
from feedline.wire.replicas import Replicas

_OPENING = "a worker to open the data set"
_RETRY_SECONDS = 0.03
_EXPLAIN_SECONDS, _LEAVE_SECONDS = 2.0, 0.5


class Service:
    def __init__(
        self,
        address: str | None,
        credentials: Credentials,
        caller: worker_pb2.Caller,
        luggage: Luggage,
    ) -> None:
        self.private, self.luggage = None, luggage
        if address is None:
            self.private = PrivateServer.acquire(luggage.pickles)
            address, credentials = self.private.address, Credentials()
        self.address = address
        self.credentials = credentials
        self.caller = caller
        # For each host, the times of the data set's files when this Loader first saw them.
        self.stamps: dict[str, str] = {}
        # Of the files that the ops read, when this Loader first asked.
        self.ops_digest = ""
        # The worker that described the pipeline, and so keeps it open for this Loader.
        self.describer: Endpoint | None = None
        self.replicas = Replicas(address, credentials)

    @property
    def coordinator(self) -> coordinator_pb2_grpc.CoordinatorStub:
        return coordinator_pb2_grpc.CoordinatorStub(self.replicas.channel)

    def keep_running(self) -> None:
        if self.private is not None:
            self.private.keep_running()

    def connect_to(self, worker: Endpoint) -> grpc.Channel:
        address = resolve(worker.address, self.replicas.address)
        return connect(address, self.credentials, worker.tls_name)

    def explain(self, channel: grpc.Channel) -> Any:
        """Begins the call."""
        method, metadata = WorkerStub(channel).Explain, self.credentials.metadata
        return method.future(self.caller, timeout=_EXPLAIN_SECONDS, metadata=metadata)

    def describe(
        self,
        request: worker_pb2.DescribeRequest,
        wait: Wait,
        known: Callable[[], Sequence[Endpoint]] = tuple,
    ) -> worker_pb2.Description:
        """Asks the nearest worker that can serve it, waiting for the service to come up.

        While `known` gives any workers, the coordinator is not needed.
        """
        awaited, trouble = f"the coordinator at {self.address}", "it has not answered"
        while not wait.is_over:
            self.keep_running()
            try:
                found = coordinator_pb2.FindWorkersResponse(workers=known())
                found = found if found.workers else self._find_workers(wait)
            except UnavailableError as error:
                self.replicas.try_next()
                if not wait.is_over:
                    awaited, trouble = f"the coordinator at {self.address}", str(error)
            else:
                if found.workers:
                    try:
                        return self._describe_at_any(found.workers, request, wait)
                    except UnavailableError as error:
                        # The last try is cut short, and says less than one that has failed.
                        if not (wait.is_over and awaited == _OPENING):
                            awaited, trouble = _OPENING, str(error)
                            wait.failed(trouble)
                else:
                    awaited = "a worker"
                    trouble = f"the coordinator at {self.address} has none that serves"
                    wait.hear(found.starting)
            time.sleep(_RETRY_SECONDS)
        raise wait.error(awaited, trouble)

    def close(self) -> None:
        if self.describer is not None:
            with self.connect_to(self.describer) as channel, contextlib.suppress(grpc.RpcError):
                metadata = self.credentials.metadata
                WorkerStub(channel).Leave(self.caller, timeout=_LEAVE_SECONDS, metadata=metadata)
        self.replicas.close()
        if self.private is not None:
            self.private.release(self.luggage.pickles)

    def _find_workers(self, wait: Wait) -> coordinator_pb2.FindWorkersResponse:
        try:
            return self.coordinator.FindWorkers(
                coordinator_pb2.FindWorkersRequest(host=host_name()),
                timeout=max(0.0, wait.deadline - time.monotonic()),
                metadata=self.credentials.metadata,
            )
        except grpc.RpcError as error:
            raise status.from_rpc(error) from None

    def _describe_at_any(
        self, workers: Sequence[Endpoint], request: worker_pb2.DescribeRequest, wait: Wait
    ) -> worker_pb2.Description:
        """A refusal may be one worker's own fault, so it is raised only if they all refuse."""
        errors: list[tuple[str, FeedlineError]] = []
        for worker in workers:
            try:
                return self._describe_at(worker, request, wait)
            except FeedlineError as error:
                errors.append((worker.name, error))
            if wait.is_over:
                break
        if any(isinstance(error, UnavailableError) for _, error in errors):
            raise UnavailableError("; ".join(f"worker {name}: {error}" for name, error in errors))
        raise errors[0][1]

    def _describe_at(
        self, worker: Endpoint, request: worker_pb2.DescribeRequest, wait: Wait
    ) -> worker_pb2.Description:
        with self.connect_to(worker) as channel:
            metadata = self.credentials.metadata
            try:
                self.luggage.hand_over(
                    channel, metadata, max(0.0, wait.deadline - time.monotonic())
                )
            except grpc.RpcError as error:
                raise status.from_rpc(error) from None
            call = WorkerStub(channel).Describe.future(request, metadata=metadata)
            while not wait.is_over:
                try:
                    reply: worker_pb2.Description = call.result(_RETRY_SECONDS)
                except grpc.FutureTimeoutError:
                    wait.ask(lambda: [self.explain(channel)])
                except grpc.RpcError as error:
                    raise status.from_rpc(error) from None
                else:
                    self.stamps.setdefault(worker.host, reply.stamp)
                    self.describer = worker
                    return reply
        raise UnavailableError("it has not answered")
